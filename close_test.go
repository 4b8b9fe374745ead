package distlock_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/simstore"
)

func TestCloseGivesALeaseFromLockItsNotice(t *testing.T) {
	for name, c := range map[string]struct {
		ttl, stop, handedOn time.Duration
		unlock              error
	}{
		"until Unlock":         {ttl, time.Second, time.Second, nil},
		"a tenth of the TTL":   {ttl, time.Hour, ttl / 10, distlock.ErrClosed},
		"within Close's bound": {time.Hour, time.Hour, 3500 * time.Millisecond, distlock.ErrClosed},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, store *simulation, other *distlock.Locker) {
				locker := locktest.New(t, store.Connector(store.Link), distlock.WithTTL(c.ttl))
				lease := locktest.Succeeds(locker.MultiMutex([]string{"a", "job"}).Lock(t.Context()))(t)
				waiter, began := queue(t.Context(), other, "job"), time.Now()
				closed, unlocked := make(chan error), make(chan error)
				go func() { closed <- locker.Close() }()
				synctest.Wait()
				equal(t, "the cause", context.Cause(lease.Context()), distlock.ErrClosed)
				time.AfterFunc(c.stop, func() { unlocked <- lease.Unlock(t.Context()) })
				locktest.Granted(t, waiter, ttl)
				equal(t, "handed on after", time.Since(began), c.handedOn)
				must(t, <-closed)
				equal(t, "closed after", time.Since(began), c.handedOn)
				expect(t, <-unlocked, c.unlock)
			})
		})
	}
}

func TestCloseWaitsForAStoreThatIsSlowButNotForOneThatIsDown(t *testing.T) {
	for name, c := range map[string]struct {
		fault    fault
		took     time.Duration
		released bool
	}{
		"slow":   {fault{There: 2 * time.Second}, 2 * time.Second, true},
		"silent": {simstore.Stall, 4300 * time.Millisecond, false},
		"down":   {simstore.Outage, 800 * time.Millisecond, false},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
				lease, began := locktest.Lock(t, locker, "job"), time.Now()
				store.Inject(c.fault, "release")
				context.AfterFunc(lease.Context(), func() { _ = lease.Unlock(lease.Context()) })
				must(t, locker.Close())
				equal(t, "closed after", time.Since(began), c.took)
				_, err := store.open(t).Mutex("job").TryLock(t.Context())
				equal(t, "the lock is free", err == nil, c.released)
			})
		})
	}
}

func TestShutdownLetsHoldersFinish(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		other, lease := store.open(t), locktest.Lock(t, locker, "held")
		done, led, shut := make(chan error), make(chan error), make(chan error, 2)
		go func() {
			done <- locker.Do(t.Context(), "job", func(ctx context.Context) error { time.Sleep(2 * time.Hour); return ctx.Err() })
		}()
		go func() {
			led <- locker.Lead(t.Context(), "leader", func(ctx context.Context) error { <-ctx.Done(); return nil })
		}()
		locktest.Lock(t, other, "taken")
		waiters, began := []<-chan locktest.Outcome{queue(t.Context(), locker, "held"), queue(t.Context(), locker, "taken")}, time.Now()
		for range cap(shut) {
			go func() { shut <- locker.Shutdown(t.Context()) }()
		}
		for _, waiter := range waiters {
			expect(t, (<-waiter).Err, distlock.ErrClosed)
		}
		expect(t, <-led, distlock.ErrClosed)
		expect(t, (<-queue(t.Context(), locker, "free")).Err, distlock.ErrClosed)
		expect(t, locker.Ping(t.Context()), distlock.ErrClosed)
		locktest.Cycle(t, other, "leader")
		equal(t, "the next leader began after", time.Since(began), 0)

		locktest.Lasts(t, lease, time.Hour)
		locktest.Refused(t, other, "job")
		must(t, <-done)
		locktest.Lasts(t, lease, time.Hour)
		locktest.Refused(t, other, "held")
		equal(t, "calls of Shutdown that returned", len(shut), 0)
		must(t, lease.Unlock(t.Context()))
		for range cap(shut) {
			must(t, <-shut)
		}
		equal(t, "shut down after", time.Since(began), 3*time.Hour)
		equal(t, "claims", store.Claims(), 1)
		_, err := locker.Inspect(t.Context(), "job")
		expect(t, err, distlock.ErrClosed)
	})
}

func TestShutdownClosesWhenItsContextEnds(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		lease, began := locktest.Succeeds(locker.Mutex("job").Lock(t.Context()))(t), time.Now()
		waiter := queue(t.Context(), store.open(t), "job")
		expect(t, locker.Shutdown(locktest.Within(t, time.Minute)), context.DeadlineExceeded)
		equal(t, "returned after", time.Since(began), time.Minute)
		equal(t, "the cause", context.Cause(lease.Context()), distlock.ErrClosed)
		locktest.Granted(t, waiter, ttl)
		equal(t, "handed on after", time.Since(began), time.Minute+ttl/10)
		must(t, locker.Close())
	})
}
