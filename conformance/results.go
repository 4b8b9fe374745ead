package conformance

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/timing"
	"github.com/distlock/distlock/once"
)

func returning(value string) func(context.Context) ([]byte, error) {
	return func(context.Context) ([]byte, error) { return []byte(value), nil }
}

// expectResult calls once.Do for key with a function that returns offered, and expects want.
func (f *fixture) expectResult(c client, key, offered, want string) {
	f.Helper()
	got, err := once.Do(f.within(timeout), c.Locker, key, time.Hour, returning(offered))
	if err != nil || string(got) != want {
		f.failWith(err, fmt.Sprintf("the result for %.40q is %.40q, %v; want %.40q", key, got, err, want))
	}
}

var results = property{"Results", []check{
	{"FunctionRunsOnce", hasResults, func(f *fixture) {
		a, b := f.open(), f.open()
		var runs atomic.Int32
		concurrently([]client{a, a, a, a, b, b, b, b}, func(c client) {
			got, err := once.Do(f.within(timeout), c.Locker, name, time.Hour, func(context.Context) ([]byte, error) {
				return fmt.Append(nil, runs.Add(1)), nil
			})
			if err != nil || string(got) != "1" {
				f.Errorf("got %q, %v", got, err)
			}
		})
		f.must(errors.Join(a.Close(), b.Close()))
		f.expectResult(f.open(), name, "again", "1")
		f.expectResult(f.open(distlock.WithPrefix(f.prefix+"x")), name, "apart", "apart")
	}},
	{"FailureLeavesTheKeyFree", hasResults, func(f *fixture) {
		a, b, failure := f.open(), f.open(), errors.New("declined")
		_, err := once.Do(f.Context(), a.Locker, name, time.Hour, func(ctx context.Context) ([]byte, error) {
			_, err := once.TryDo(ctx, b.Locker, name, time.Hour, returning("early"))
			f.expect("TryDo while the function runs", err, distlock.ErrLocked)
			return []byte("partial"), failure
		})
		f.expect("Do", err, failure)
		f.expectResult(b, name, "", "")
		f.expectResult(a, name, "again", "")
	}},
	{"KeysAreApartFromEachOtherAndFromLocks", hasResults, func(f *fixture) {
		a := f.open()
		for _, held := range []string{name, "once:" + name, "%once:" + name, "!once:" + name} {
			f.lock(a, held)
		}
		f.expectResult(a, name, "kept", "kept")
		for _, key := range awkwardNames {
			f.expectResult(a, key, key, key)
		}
		for _, key := range awkwardNames {
			f.expectResult(a, key, "again", key)
		}
		f.cycle(a, awkwardNames[0])
	}},
	{"SizeLimit", hasResults, func(f *fixture) {
		a := f.open()
		largest := string(bytes.Repeat([]byte{0, 0xff, '\'', '\\'}, f.guarantees.ResultBytes/4))
		f.expectResult(a, "largest", largest, largest)
		f.expectResult(a, "largest", "again", largest)
		for _, offered := range []string{largest + "x", "again"} {
			got, err := once.Do(f.Context(), a.Locker, name, time.Hour, returning(offered))
			f.expect("Do", err, once.ErrTooLarge)
			if string(got) == "again" {
				f.Fatal("the function ran twice")
			}
		}
	}},
	{"OlderTokenDoesNotOverwrite", hasResults, func(f *fixture) {
		store := f.open().Driver().Info().Results
		const token = 1<<62 + 100 // as a float64 it equals its neighbours
		for _, step := range []struct {
			token         int64
			offered, want string
		}{{token, "first", "first"}, {token - 1, "older", "first"}, {999, "shorter", "first"}, {token + 1, "newer", "newer"}} {
			f.must(store.Save(f.Context(), driver.Result{Key: name, Value: []byte(step.offered), Token: step.token, Keep: time.Hour}))
			got, err := store.Load(f.Context(), name)
			f.must(err)
			if string(got.Value) != step.want {
				f.Fatalf("after %q the result is %q", step.offered, got.Value)
			}
		}
	}},
	{"DeleteSparesANewerResult", hasResults, func(f *fixture) {
		store := f.open().Driver().Info().Results
		const token = 1<<62 + 100
		f.must(store.Save(f.Context(), driver.Result{Key: name, Value: []byte("kept"), Token: token + 1, Keep: time.Hour}))
		for _, step := range []struct{ deleted, want int64 }{{token, token + 1}, {token + 1, 0}, {token + 1, 0}} {
			f.must(store.Delete(f.Context(), name, step.deleted))
			got, err := store.Load(f.Context(), name)
			f.must(err)
			if got.Token != step.want || (got.Value == nil) != (step.want == 0) {
				f.Fatalf("after a Delete with the token %d the result is %+v", step.deleted, got)
			}
		}
	}},
	{"ForgottenResultIsMadeAgain", hasResults, func(f *fixture) {
		a, b := f.open(), f.open()
		f.must(once.Forget(f.within(timeout), a.Locker, name))
		f.expectResult(a, name, "first", "first")
		f.expectResult(a, "other", "kept", "kept")
		f.must(once.Forget(f.within(timeout), b.Locker, name))
		f.expectResult(a, name, "second", "second")
		f.expectResult(b, name, "third", "second")
		f.expectResult(b, "other", "again", "kept")
	}},
	{"ResultsExpireAndAreRemoved", hasResults, func(f *fixture) {
		a, began := f.openShortTTL(), time.Now()
		do := func(key, offered string, keep time.Duration) string {
			got, err := once.Do(f.within(timeout), a.Locker, key, keep, returning(offered))
			f.must(err)
			return string(got)
		}
		do(name, "first", f.TTL)
		do("never asked for again", "first", f.TTL)
		if f.stored() == 0 {
			timing.Miss(f.T, "the harness does not see a result")
		}
		f.eventually("the function runs again", f.recovery()+prompt, func() bool {
			return do(name, "second", time.Millisecond) == "second"
		})
		if kept := time.Since(began); kept < f.TTL {
			f.Fatalf("a result for %v was kept for %v", f.TTL, kept)
		}
		f.eventually("the results are removed", 3*timeout, func() bool { return f.stored() == 0 })
	}},
	{"ResultIsSavedAfterALostReply", allOf(hasResults, network), func(f *fixture) {
		a := f.open()
		_, err := once.Do(f.within(timeout), a.Locker, name, time.Hour, func(context.Context) ([]byte, error) {
			a.link.LoseReply(0)
			return []byte("first"), nil
		})
		if f.guarantees.SurvivesReconnect || !errors.Is(err, distlock.ErrLost) {
			f.must(err)
		}
		f.expectResult(f.open(), name, "again", "first")
	}},
	{"OutageRunsNothing", allOf(hasResults, network), func(f *fixture) {
		a := f.open()
		f.expectResult(a, name, "first", "first")
		a.link.Blackhole()
		began := time.Now()
		got, err := once.Do(f.within(200*time.Millisecond), a.Locker, name, time.Hour, returning("again"))
		f.expect("Do", err, distlock.ErrUnavailable, distlock.ErrLocked)
		if got != nil {
			f.Fatalf("Do returned %q", got)
		} else if time.Since(began) > deadlineSlack {
			timing.Miss(f.T, "Do returned after %v", time.Since(began))
		}
		a.link.Heal()
		f.expectResult(a, name, "again", "first")
	}},
}}
