package memlock

import (
	"context"
	"crypto/rand"
	"errors"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/conformance"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/once"
)

func harness() conformance.Harness {
	count := func(matches func(key) bool) (claims int, _ error) {
		memory.Lock()
		defer memory.Unlock()
		for k, queue := range memory.queues {
			if matches(k) {
				claims += len(queue)
			}
		}
		for k := range memory.results {
			if matches(k) {
				claims++
			}
		}
		return claims, nil
	}
	return conformance.Harness{
		URL: "mem://suite",
		TTL: time.Second,
		Claims: func(_ context.Context, prefix, name string) (int, error) {
			return count(func(k key) bool { return k == key{namespace{"suite", prefix}, name, false} })
		},
		Stored: func(_ context.Context, prefix string) (int, error) {
			return count(func(k key) bool { return k.namespace.prefix == prefix })
		},
		Drop: func(_ context.Context, prefix, name string) error {
			if !lose(key{namespace{"suite", prefix}, name, false}, func(*claim) bool { return true }) {
				return errors.New("nobody holds it")
			}
			return nil
		},
	}
}

func TestConformance(t *testing.T) { locktest.Slow(t); t.Parallel(); conformance.Run(t, harness()) }

func TestAdapted(t *testing.T) { locktest.Slow(t); t.Parallel(); conformance.RunAdapted(t, harness()) }

func TestOnlyLockersWithOneNameShareLocks(t *testing.T) {
	for _, c := range []struct {
		first, second string
		want          error
	}{
		{"mem://", "mem://", nil},
		{"mem://one", "mem://two", nil},
		{"mem://shop", "MEM://Shop/", distlock.ErrLocked},
	} {
		locktest.Lock(t, locktest.Open(t, c.first), "job")
		lease, err := locktest.Open(t, c.second).Mutex("job").TryLock(t.Context())
		if locktest.UnlockAtClose(lease); !errors.Is(err, c.want) {
			t.Errorf("%s and %s: got %v, want %v", c.first, c.second, err, c.want)
		}
	}
}

func TestLoseEndsTheLeaseBeforeItReturns(t *testing.T) {
	locker := locktest.Open(t, "mem://")
	if Lose(locker, "job") {
		t.Error("lost a lock that nobody held")
	}
	err := locker.Do(t.Context(), "job", func(ctx context.Context) error {
		if !Lose(locker, "job") || !errors.Is(context.Cause(ctx), distlock.ErrLost) {
			t.Errorf("the cause is %v", context.Cause(ctx))
		}
		return nil
	})
	if !errors.Is(err, distlock.ErrLost) {
		t.Errorf("Do returned %v", err)
	}
}

func TestFailStagesAnOutageOfOneLocker(t *testing.T) {
	url := "mem://" + rand.Text()
	locker, other := locktest.Open(t, url+"?connect=lazy"), locktest.Open(t, url)
	Fail(locker, distlock.ErrUnavailable)
	_, lockErr := locker.Mutex("job").TryLock(t.Context())
	_, inspectErr := locker.Inspect(t.Context(), "job")
	_, onceErr := once.TryDo(t.Context(), locker, "key", time.Hour, nil)
	for _, err := range []error{lockErr, inspectErr, onceErr, locker.Ping(t.Context()), locker.RaiseTokens(t.Context(), 1)} {
		if !errors.Is(err, distlock.ErrUnavailable) {
			t.Errorf("got %v", err)
		}
	}
	waiter := locktest.Start(t.Context(), locker, "job")
	locktest.Cycle(t, other, "job")
	Fail(locker, nil)
	locktest.Granted(t, waiter, locktest.Timeout)
}
