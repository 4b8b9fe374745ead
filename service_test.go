package distlock_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/simstore"
	"github.com/distlock/distlock/once"
)

func TestLazyLockerConnectsOnFirstUse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, attempts := newSimulation(), new(atomic.Int32)
		var failure atomic.Pointer[error]
		failure.Store(&driver.ErrUnavailable)
		locker := locktest.Succeeds(distlock.New(t.Context(), locktest.Opener(func(ctx context.Context, config driver.Config) (driver.Driver, error) {
			attempts.Add(1)
			if *failure.Load() != nil {
				return nil, *failure.Load()
			}
			return store.Connector(store.Link)(ctx, config)
		}), distlock.WithLazyConnect()))(t)
		defer func() { must(t, locker.Close()) }()
		equal(t, "attempts", attempts.Load(), 0)
		equal(t, "guarantees", locker.Guarantees(), driver.Guarantees{Inspection: true, ResultBytes: 1})

		expect(t, locker.Ping(t.Context()), distlock.ErrUnavailable)
		failure.Store(&simstore.ErrDenied)
		_, err := locker.Mutex("job").Lock(t.Context())
		expect(t, err, simstore.ErrDenied, distlock.ErrUnavailable)
		failure.Store(&driver.ErrUnavailable)
		var waiters []<-chan locktest.Outcome
		for i := range 100 {
			waiters = append(waiters, queue(t.Context(), locker, fmt.Sprint(i)))
		}
		if elapse(time.Second); attempts.Load() > 14 {
			t.Errorf("%d attempts to connect in a second", attempts.Load())
		}
		failure.Store(new(error))
		for _, waiter := range waiters {
			locktest.Granted(t, waiter, time.Second)
		}
		equal(t, "fencing", locker.Guarantees().Fencing, true)
	})
}

func TestShortDeadlineOfALazyLockerReportsTheOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		locker := locktest.New(t, func(context.Context, driver.Config) (driver.Driver, error) {
			time.Sleep(3 * time.Millisecond)
			return nil, driver.ErrUnavailable
		}, distlock.WithLazyConnect())
		calls := []func(context.Context) error{
			func(ctx context.Context) error { _, err := locker.Mutex("job").TryLock(ctx); return err },
			func(ctx context.Context) error { _, err := locker.MultiMutex([]string{"a", "b"}).Lock(ctx); return err },
			func(ctx context.Context) error { _, err := locker.Inspect(ctx, "job"); return err },
			func(ctx context.Context) error { _, err := once.TryDo(ctx, locker, "key", time.Hour, nil); return err },
		}
		for i := 1; i < 400; i++ {
			expect(t, calls[i/7%len(calls)](locktest.Within(t, time.Duration(i%7)*time.Millisecond)), distlock.ErrUnavailable)
		}
	})
}

func TestLazyLockerRefusesWhatItsStoreTurnsOutToLack(t *testing.T) {
	locker := locktest.Succeeds(openMistaken(t, driver.Info{}, distlock.WithLazyConnect()))(t)
	defer func() { must(t, locker.Close()) }()
	_, onceErr := once.Do(t.Context(), locker, "key", time.Hour, nil)
	_, readErr := locker.RWMutex("job").RLock(t.Context())
	_, permitErr := locker.Semaphore("job", 2).Lock(t.Context())
	_, inspectErr := locker.Inspect(t.Context(), "job")
	for _, err := range []error{onceErr, readErr, permitErr, inspectErr} {
		expect(t, err, errors.ErrUnsupported)
	}
}

func TestLazyLockerClosesWhileItConnects(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		locker := locktest.Succeeds(distlock.New(t.Context(), locktest.Opener(func(ctx context.Context, _ driver.Config) (driver.Driver, error) {
			<-ctx.Done()
			return nil, ctx.Err()
		}), distlock.WithLazyConnect()))(t)
		waiter, began := queue(t.Context(), locker, "job"), time.Now()
		must(t, locker.Close())
		expect(t, (<-waiter).Err, distlock.ErrClosed)
		equal(t, "the time that Close took", time.Since(began), 0)
	})
}

func TestLeadOutlastsARefusalOnceItHasReachedTheStore(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		lead := func() error { return locker.Lead(t.Context(), "job", func(context.Context) error { return nil }) }
		store.Inject(simstore.Refusal, "try")
		expect(t, lead(), simstore.ErrDenied)

		store.Heal()
		lease := locktest.Lock(t, store.open(t), "job")
		ended := make(chan error, 1)
		go func() { ended <- lead() }()
		synctest.Wait()
		store.Inject(simstore.Refusal, "try")
		must(t, lease.Unlock(t.Context()))
		elapse(time.Minute)
		equal(t, "calls of Lead that ended", len(ended), 0)
		store.Heal()
		elapse(2 * time.Second)
		equal(t, "calls of Lead that ended", len(ended), 1)
		must(t, <-ended)
	})
}

func TestEachLeaseShowsItsOwnLabel(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		url := "mem://" + rand.Text()
		locker, other := locktest.Open(t, url, distlock.WithOwner("default")), locktest.Open(t, url)
		start := func(ctx context.Context, label string) <-chan *distlock.Lease {
			granted := make(chan *distlock.Lease, 1)
			go func() { lease, _ := locker.Mutex("job", distlock.WithLabel(label)).Lock(ctx); granted <- lease }()
			synctest.Wait()
			return granted
		}
		lease := locktest.Lock(t, other, "job")
		leaving, leave := context.WithCancel(t.Context())
		start(leaving, "gone")
		waiters := []<-chan *distlock.Lease{start(t.Context(), "a"), start(t.Context(), "b"), start(t.Context(), "")}
		leave()
		synctest.Wait()
		for i, want := range []string{"a", "b", "default"} {
			must(t, lease.Unlock(t.Context()))
			lease = <-waiters[i]
			equal(t, "the owner", locktest.Succeeds(other.Inspect(t.Context(), "job"))(t).Holders[0].Owner, want)
		}
		if _, err := locker.Mutex("long", distlock.WithLabel(strings.Repeat("x", 257))).Lock(t.Context()); err == nil {
			t.Error("a label of 257 bytes was accepted")
		}
	})
}

func TestManyWatchersCostOneAndHearEachChangeOnce(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		var states, outages atomic.Int32
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		const watchers = 100
		for range watchers {
			go func() {
				for _, err := range locker.Watch(ctx, "job") {
					if err == nil {
						states.Add(1)
					} else {
						outages.Add(1)
					}
				}
			}()
		}
		for i, change := range []func(){
			func() {}, func() { locktest.Lock(t, locker, "job") },
			func() { store.Inject(simstore.Outage); elapse(time.Second); store.Heal() },
		} {
			change()
			elapse(time.Second)
			equal(t, "states", states.Load(), int32(i+1)*watchers)
		}
		equal(t, "outages", outages.Load(), watchers)
		stop()
		elapse(time.Minute)
		equal(t, "inspections", store.Count("inspect"), 9)
		for _, err := range locker.Watch(t.Context(), "") {
			expect(t, err, distlock.ErrInvalidName)
		}
	})
}

// A detached context is how programs kept the values alone before context.WithoutCancel.
type detached struct {
	context.Context
	done chan struct{}
}

func (d detached) Done() <-chan struct{} { return d.done }

func TestWaitThatCanNeverSucceedFailsAtOnce(t *testing.T) {
	type lock = func(context.Context) (*distlock.Lease, error)
	simulate(t, func(t *testing.T, store *simulation, l *distlock.Locker) {
		wait := distlock.WithWait(time.Minute)
		write, read, several := l.Mutex("job", wait).Lock, l.RWMutex("job", wait).RLock, l.MultiMutex([]string{"a", "job"}, wait).Lock
		oneOfOne, oneOfTwo := l.Semaphore("job", 1, wait).Lock, l.Semaphore("job", 2, wait).Lock
		same := func(ctx context.Context) context.Context { return ctx }
		derived := func(ctx context.Context) context.Context {
			ctx, cancel := context.WithTimeout(context.WithValue(ctx, detached{}, 1), time.Hour)
			t.Cleanup(cancel)
			return ctx
		}
		for name, c := range map[string]struct {
			outer, inner lock
			pass         func(context.Context) context.Context
			waits        bool
		}{
			"the same context":      {write, write, same, false},
			"a derived context":     {write, write, derived, false},
			"a reader in a writer":  {write, read, same, false},
			"a writer in a reader":  {read, write, derived, false},
			"one of several names":  {several, write, same, false},
			"several names":         {write, several, same, false},
			"the only permit":       {oneOfOne, oneOfOne, same, false},
			"WithoutCancel":         {write, write, func(ctx context.Context) context.Context { return derived(context.WithoutCancel(ctx)) }, true},
			"a type that detaches":  {write, write, func(ctx context.Context) context.Context { return detached{ctx, make(chan struct{})} }, true},
			"another Locker":        {store.open(t).Mutex("job").Lock, write, same, true},
			"a permit of another's": {oneOfTwo, oneOfTwo, func(ctx context.Context) context.Context { locktest.Succeeds(oneOfTwo(t.Context()))(t); return ctx }, true},
		} {
			outer := locktest.Succeeds(c.outer(t.Context()))(t)
			began := time.Now()
			_, err := c.inner(c.pass(outer.Context()))
			if expect(t, err, distlock.ErrLocked); (time.Since(began) > 0) != c.waits || strings.Contains(err.Error(), "wait for itself") == c.waits {
				t.Errorf("%s: after %v: %v", name, time.Since(began), err)
			}
			must(t, outer.Unlock(t.Context()))
			for _, left := range locktest.Succeeds(l.Inspect(t.Context(), "job"))(t).Holders {
				must(t, l.Break(t.Context(), left))
			}
		}
		err := l.Do(t.Context(), "job", func(ctx context.Context) error {
			return l.Do(ctx, "between", func(ctx context.Context) error { return l.Do(ctx, "job", nil) })
		})
		expect(t, err, distlock.ErrLocked)
	})
}

func TestRenewalsGoFirstThenReleasesThenAttempts(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		var leases []*distlock.Lease
		for i := range 700 {
			leases = append(leases, locktest.Lock(t, locker, fmt.Sprint("held-", i)))
		}
		kept := locktest.Lock(t, locker, "kept")
		store.Inject(fault{There: time.Second}, "try", "release")
		before := store.Count("try")
		for i := range 600 {
			locktest.Start(t.Context(), locker, fmt.Sprint(i))
		}
		synctest.Wait()
		equal(t, "attempts in flight", store.Count("try")-before, 256)
		for _, lease := range leases {
			go func() { _ = lease.Unlock(t.Context()) }()
		}
		synctest.Wait()
		equal(t, "releases in flight", store.Count("release"), 256)
		elapse(1500 * time.Millisecond)
		equal(t, "attempts while releases wait", store.Count("try")-before, 256)
		locktest.Lasts(t, kept, 2*ttl)
		equal(t, "claims", store.Claims(), 601)
		store.Heal()
	})
}
