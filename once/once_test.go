package once_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/testkit/locktest"
	_ "github.com/distlock/distlock/memlock"
	"github.com/distlock/distlock/once"
)

const key = "key"

type function = func(context.Context) ([]byte, error)

func returning(value string) function {
	return func(context.Context) ([]byte, error) { return []byte(value), nil }
}

func forbidden(t *testing.T) function {
	return func(context.Context) ([]byte, error) {
		t.Error("the function ran")
		return nil, nil
	}
}

// gives checks what Do returns for key, with a function that would return offered.
func gives(t *testing.T, locker *distlock.Locker, offered, want string) {
	t.Helper()
	if got, err := once.Do(locktest.Within(t, locktest.Timeout), locker, key, time.Hour, returning(offered)); err != nil || string(got) != want {
		t.Fatalf("got %q, %v; want %q", got, err, want)
	}
}

func expect(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got the error %v, want %v", err, want)
	}
}

// simulated runs test on simulated time, with a store of its own.
func simulated(t *testing.T, test func(t *testing.T, url string)) {
	synctest.Test(t, func(t *testing.T) { test(t, fmt.Sprint("mem://once-", stores.Add(1))) })
}

var stores atomic.Int32

// occupy runs a function that takes a minute, in the background.
func occupy(t *testing.T, locker *distlock.Locker, err error) (wait func()) {
	var running sync.WaitGroup
	running.Go(func() {
		_, _ = once.Do(t.Context(), locker, key, time.Hour, func(context.Context) ([]byte, error) {
			time.Sleep(time.Minute)
			return []byte("first"), err
		})
	})
	synctest.Wait()
	return running.Wait
}

func TestResultIsKeptForItsTimeAndNoLonger(t *testing.T) {
	simulated(t, func(t *testing.T, url string) {
		a, b := locktest.Open(t, url), locktest.Open(t, url)
		gives(t, a, "first", "first")
		time.Sleep(time.Hour - time.Millisecond)
		gives(t, b, "second", "first")
		time.Sleep(time.Millisecond) // the repeat has not extended it
		gives(t, b, "third", "third")
	})
}

func TestWaiterGetsTheResultOrTakesOverAfterAFailure(t *testing.T) {
	for want, err := range map[string]error{"first": nil, "second": errors.New("declined")} {
		simulated(t, func(t *testing.T, url string) {
			defer occupy(t, locktest.Open(t, url), err)()
			time.Sleep(time.Minute - time.Second)
			gives(t, locktest.Open(t, url), "second", want)
		})
	}
}

func TestTryDoAndWithWaitBoundTheWait(t *testing.T) {
	simulated(t, func(t *testing.T, url string) {
		a, b := locktest.Open(t, url), locktest.Open(t, url)
		wait := occupy(t, a, nil)
		for _, locker := range []*distlock.Locker{a, b} {
			began := time.Now()
			_, err := once.TryDo(t.Context(), locker, key, time.Hour, forbidden(t))
			expect(t, err, distlock.ErrLocked)
			for _, limit := range []time.Duration{0, 3 * time.Second} {
				_, err = once.Do(t.Context(), locker, key, time.Hour, forbidden(t), distlock.WithWait(limit))
				expect(t, err, distlock.ErrLocked)
			}
			_, err = once.Do(locktest.Within(t, time.Second), locker, key, time.Hour, forbidden(t))
			if expect(t, err, context.DeadlineExceeded); time.Since(began) != 4*time.Second {
				t.Errorf("the calls took %v", time.Since(began))
			}
		}
		wait()
		if got, err := once.TryDo(t.Context(), b, key, time.Hour, forbidden(t)); err != nil || string(got) != "first" {
			t.Errorf("got %q, %v", got, err)
		}
	})
}

func TestPanicLeavesTheKeyFree(t *testing.T) {
	locker := locktest.Open(t, "mem://")
	defer func() {
		if got := recover(); got != "boom" {
			t.Errorf("recovered %v", got)
		}
		gives(t, locker, "second", "second")
	}()
	_, _ = once.Do(t.Context(), locker, key, time.Hour, func(context.Context) ([]byte, error) { panic("boom") })
}

func TestNilIsAResult(t *testing.T) {
	locker := locktest.Open(t, "mem://")
	got, err := once.Do(t.Context(), locker, key, time.Hour, func(context.Context) ([]byte, error) { return nil, nil })
	if got == nil || err != nil {
		t.Errorf("got %v, %v", got, err)
	}
	gives(t, locker, "second", "")
}

func TestCallersCannotChangeAKeptResult(t *testing.T) {
	locker := locktest.Open(t, "mem://")
	for range 2 {
		clear(locktest.Succeeds(once.Do(t.Context(), locker, key, time.Hour, returning("first")))(t))
	}
	gives(t, locker, "second", "first")
}

func TestBadCallsRunNothing(t *testing.T) {
	locker := locktest.Open(t, "mem://")
	for _, keep := range []time.Duration{0, -time.Second} {
		if _, err := once.Do(t.Context(), locker, key, keep, forbidden(t)); err == nil || !strings.Contains(err.Error(), "give a positive time") {
			t.Errorf("keep %v: %v", keep, err)
		}
	}
	for _, bad := range []string{"", strings.Repeat("k", 1025)} {
		_, err := once.Do(t.Context(), locker, bad, time.Hour, forbidden(t))
		expect(t, err, distlock.ErrInvalidName)
	}
	_, err := once.Do(t.Context(), locktest.OpenWithResults(t, "mem://", 0, nil), key, time.Hour, forbidden(t))
	expect(t, err, errors.ErrUnsupported)
	_, err = once.Do(locktest.Within(t, 0), locker, key, time.Hour, forbidden(t))
	expect(t, err, context.DeadlineExceeded)

	locktest.Succeeds(once.Do(t.Context(), locker, key, math.MaxInt64, returning("for ever")))(t)
	gives(t, locker, "second", "for ever")
	locktest.Must(t, locker.Close())
	_, err = once.Do(t.Context(), locker, key, time.Hour, forbidden(t))
	expect(t, err, distlock.ErrClosed)
}

func TestTooLargeIsReturnedOnceAndNotMadeAgain(t *testing.T) {
	locker := locktest.Open(t, "mem://")
	large := strings.Repeat("x", 256<<10+1)
	got, err := once.Do(t.Context(), locker, key, time.Hour, returning(large))
	if expect(t, err, once.ErrTooLarge); string(got) != large {
		t.Errorf("the first caller got %d bytes", len(got))
	}
	got, err = once.Do(t.Context(), locker, key, time.Hour, forbidden(t))
	if expect(t, err, once.ErrTooLarge); got != nil || !strings.Contains(err.Error(), "262145 bytes, and this store keeps 262144") {
		t.Errorf("the repeat got %d bytes, %v", len(got), err)
	}
}

func TestForeignValueIsAnErrorAndNotAResult(t *testing.T) {
	locker := locktest.Open(t, "mem://")
	locktest.Must(t, locker.Driver().Info().Results.Save(t.Context(), driver.Result{Key: key, Value: []byte("junk"), Token: 1, Keep: time.Hour}))
	_, err := once.Do(t.Context(), locker, key, time.Hour, forbidden(t))
	expect(t, err, format.ErrDamaged)
}

func TestFinishedWorkIsKeptAfterItsContextEnds(t *testing.T) {
	locker := locktest.Open(t, "mem://")
	ctx, cancel := context.WithCancel(t.Context())
	locktest.Succeeds(once.Do(ctx, locker, key, time.Hour, func(context.Context) ([]byte, error) {
		cancel()
		return []byte("first"), nil
	}))(t)
	gives(t, locker, "second", "first")
}

func TestLostLeaseIsReportedAndDoesNotOverwrite(t *testing.T) {
	simulated(t, func(t *testing.T, url string) {
		a, b := locktest.Open(t, url, distlock.WithTTL(time.Second)), locktest.Open(t, url)
		got, err := once.Do(t.Context(), a, key, time.Hour, func(ctx context.Context) ([]byte, error) {
			<-ctx.Done()
			gives(t, b, "newer", "newer")
			return []byte("older"), nil
		}, distlock.WithMaxHold(time.Second))
		if expect(t, err, distlock.ErrLost); string(got) != "older" {
			t.Errorf("got %q", got)
		}
		gives(t, a, "third", "newer")
	})
}

func TestFunctionDoesNotStartUnderALeaseThatIsLost(t *testing.T) {
	simulated(t, func(t *testing.T, url string) {
		slow := locktest.HookedResults{BeforeLoad: func() error { time.Sleep(2 * time.Second); return nil }}
		locker := locktest.OpenWithResults(t, url, format.LargeResult, slow.Around)
		_, err := once.Do(t.Context(), locker, key, time.Hour, forbidden(t), distlock.WithMaxHold(time.Second))
		expect(t, err, distlock.ErrLost)
	})
}

// downUntil is an outage of the results alone, while locks work.
func downUntil(end time.Time) func() error {
	return func() error {
		if time.Now().Before(end) {
			return driver.ErrUnavailable
		}
		return nil
	}
}

func TestOnlyDoWaitsThroughAnOutageOfTheResults(t *testing.T) {
	simulated(t, func(t *testing.T, url string) {
		began := time.Now()
		locker := locktest.OpenWithResults(t, url, format.LargeResult, locktest.HookedResults{BeforeLoad: downUntil(began.Add(20 * time.Second))}.Around)
		_, tryErr := once.TryDo(t.Context(), locker, key, time.Hour, forbidden(t))
		_, waitErr := once.Do(t.Context(), locker, key, time.Hour, forbidden(t), distlock.WithWait(time.Second))
		for _, err := range []error{tryErr, waitErr} {
			if expect(t, err, distlock.ErrUnavailable); errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("the caller's context has not ended: %v", err)
			}
		}
		gives(t, locker, "first", "first")
	})
}

func TestSavingOutlastsAnOutageOrSaysThatItDidNot(t *testing.T) {
	simulated(t, func(t *testing.T, url string) {
		locker := locktest.OpenWithResults(t, url, format.LargeResult, locktest.HookedResults{BeforeSave: downUntil(time.Now().Add(20 * time.Second))}.Around)
		got, err := once.Do(locktest.Within(t, time.Second), locker, key, time.Hour, returning("first"))
		if expect(t, err, distlock.ErrUnavailable); string(got) != "first" || !strings.Contains(err.Error(), "the function ran") {
			t.Errorf("got %q, %v", got, err)
		}
		gives(t, locker, "second", "second")
		gives(t, locker, "third", "second")
	})
}

func TestTryDoDoesNotWaitEvenWithAWait(t *testing.T) {
	simulated(t, func(t *testing.T, url string) {
		defer occupy(t, locktest.Open(t, url), nil)()
		began := time.Now()
		_, err := once.TryDo(t.Context(), locktest.Open(t, url), key, time.Hour, forbidden(t), distlock.WithWait(time.Minute))
		if expect(t, err, distlock.ErrLocked); time.Since(began) != 0 {
			t.Errorf("it waited %v", time.Since(began))
		}
	})
}
