package distlock_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/simstore"
)

func TestRefusedCallerWaitsForASlowWithdrawal(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		store.Inject(fault{There: time.Second}, "release")
		locktest.Succeeds(store.open(t).Semaphore("job", 2).Lock(t.Context()))(t)
		for _, try := range []func(context.Context) (*distlock.Lease, error){locker.Semaphore("job", 1).TryLock, locker.RWMutex("job").TryRLock} {
			began := time.Now()
			if _, err := try(t.Context()); err == nil {
				t.Fatal("it was not refused")
			}
			equal(t, "returned after", time.Since(began), time.Second)
		}
	})
}

func TestLostReplyIsRecoveredWithOneClaim(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		store.InjectOnce(simstore.LostReply, "try")
		lease := locktest.Lock(t, locker, "job")
		equal(t, "claims", store.Claims(), 1)
		store.InjectOnce(simstore.LostReply, "release")
		must(t, lease.Unlock(t.Context()))
		equal(t, "claims", store.Claims(), 0)
	})
}

func TestUnansweredAcquireIsWithdrawnOnceTheStoreIsBack(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		store.InjectBy(func(operation string) fault {
			return fault{Err: distlock.ErrUnavailable, Executed: operation == "try"}
		})
		_, err := locker.Mutex("job").TryLock(t.Context())
		expect(t, err, distlock.ErrUnavailable, distlock.ErrLocked)
		elapse(time.Hour)
		equal(t, "claims in the outage", store.Claims(), 1)
		store.Heal()
		elapse(time.Second)
		equal(t, "claims", store.Claims(), 0)
	})
}

func TestLockWaitsThroughAnOutageWithoutSpinning(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		store.Inject(simstore.Outage)
		waiter := queue(t.Context(), locker, "job")
		elapse(time.Minute)
		if tries := store.Count("try"); tries > 250 {
			t.Fatalf("%d attempts in a minute", tries)
		}
		store.Heal()
		locktest.Granted(t, waiter, time.Second)
	})
}

func TestEveryWaiterHearsOfAnOutage(t *testing.T) {
	for name, f := range map[string]fault{"refused": simstore.Outage, "silent": simstore.Stall} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
				store.Inject(f)
				queue(t.Context(), locker, "job")
				_, err := locker.Mutex("job").Lock(locktest.Within(t, time.Second))
				expect(t, err, context.DeadlineExceeded)
				expect(t, err, distlock.ErrUnavailable, distlock.ErrLocked)
				_, err = locker.Mutex("job", distlock.WithWait(time.Minute)).Lock(t.Context())
				expect(t, err, distlock.ErrUnavailable, distlock.ErrLocked, context.DeadlineExceeded)
				_, err = locker.Mutex("job").TryLock(t.Context())
				expect(t, err, distlock.ErrUnavailable, distlock.ErrLocked, context.DeadlineExceeded)
			})
		})
	}
}

func TestRefusalFailsAtOnce(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		store.Inject(simstore.Refusal, "try")
		began := time.Now()
		_, err := locker.Mutex("job").Lock(t.Context())
		expect(t, err, simstore.ErrDenied, distlock.ErrUnavailable)
		equal(t, "time taken", time.Since(began), 0)
	})
}

func TestLocalWaitersAreServedInOrderAndCostOneClaim(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		lease := locktest.Lock(t, store.open(t), "job")
		var waiters []<-chan locktest.Outcome
		for range 200 {
			waiters = append(waiters, queue(t.Context(), locker, "job"))
		}
		elapse(ttl)
		equal(t, "claims", store.Claims(), 2)
		equal(t, "tries, with three heartbeats", store.Count("try"), 4)
		for _, waiter := range waiters {
			token := lease.Token()
			must(t, lease.Unlock(t.Context()))
			if lease = locktest.Granted(t, waiter, time.Nanosecond); lease.Token() <= token {
				t.Fatalf("token %d came after %d", lease.Token(), token)
			}
		}
		equal(t, "releases, one for each 64", store.Count("release"), 3)
		must(t, lease.Unlock(t.Context()))
		equal(t, "claims", store.Claims(), 0)
	})
}

func TestHandoffEndsTenMillisecondsAfterTheGrant(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		first := locktest.Lock(t, locker, "job")
		second, third := queue(t.Context(), locker, "job"), queue(t.Context(), locker, "job")
		remote := queue(t.Context(), store.open(t), "job")
		elapse(9 * time.Millisecond)
		must(t, first.Unlock(t.Context()))
		lease := locktest.Granted(t, second, time.Nanosecond)
		equal(t, "the token of a handoff", lease.Token(), first.Token()+1)
		must(t, first.Unlock(t.Context()))
		must(t, lease.Context().Err())
		elapse(time.Millisecond)
		must(t, lease.Unlock(t.Context()))
		must(t, locktest.Granted(t, remote, time.Nanosecond).Unlock(t.Context()))
		locktest.Granted(t, third, time.Nanosecond)
	})
}

func TestNextWaiterInheritsThePlaceInTheStore(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		lease := locktest.Lock(t, store.open(t), "job")
		ctx, cancel := context.WithCancel(t.Context())
		leaving, staying := queue(ctx, locker, "job"), queue(t.Context(), locker, "job")
		queue(t.Context(), store.open(t), "job")
		cancel()
		expect(t, (<-leaving).Err, context.Canceled, distlock.ErrUnavailable, distlock.ErrLocked)
		must(t, lease.Unlock(t.Context()))
		locktest.Granted(t, staying, time.Nanosecond)
	})
}

func TestLockBehindARefusedTryLockQueuesAtOnce(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		locktest.Lock(t, store.open(t), "job")
		store.Inject(fault{Back: time.Millisecond})
		go func() { _, _ = locker.Mutex("job").TryLock(t.Context()) }()
		synctest.Wait()
		queue(t.Context(), locker, "job")
		elapse(2 * time.Millisecond)
		equal(t, "claims", store.Claims(), 2)
	})
}

func TestTryLockDoesNotMeetItsOwnLockersRelease(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		lease := locktest.Lock(t, locker, "job")
		store.Inject(fault{There: time.Second}, "release")
		expect(t, lease.Unlock(locktest.Within(t, 0)), context.DeadlineExceeded)
		_, err := locker.Mutex("job").TryLock(t.Context())
		must(t, err)
	})
}

func TestCapacityMakesWaitersWaitButNeverHolders(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		store.Room = 1
		lease := locktest.Lock(t, locker, "first")
		_, err := locker.Mutex("second").Lock(lease.Context())
		expect(t, err, distlock.ErrCapacity)
		waiter := queue(t.Context(), locker, "second")
		_, err = locker.Mutex("second").TryLock(t.Context())
		expect(t, err, distlock.ErrCapacity, distlock.ErrLocked)
		_, err = locker.Mutex("second").Lock(lease.Context())
		expect(t, err, distlock.ErrCapacity)
		must(t, lease.Unlock(t.Context()))
		locktest.Granted(t, waiter, time.Nanosecond)
	})
}

func TestLockOptionsThatLeaveNoTime(t *testing.T) {
	simulate(t, func(t *testing.T, _ *simulation, locker *distlock.Locker) {
		_, err := locker.Mutex("job", distlock.WithWait(0)).Lock(t.Context())
		must(t, err)
		_, err = locker.Mutex("job", distlock.WithWait(-time.Second)).Lock(t.Context())
		expect(t, err, distlock.ErrLocked)
		if _, err = locker.Mutex("other", distlock.WithMaxHold(0)).Lock(t.Context()); err == nil {
			t.Fatal("a hold of no time was granted")
		}
	})
}

func TestWakeDuringARequestIsActedOnAtOnce(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		store.InjectOnce(fault{Meanwhile: driver.Listener.Wake}, "try")
		locktest.Lock(t, locker, "job")
		elapse(time.Nanosecond)
		equal(t, "renewals after the grant", store.Count("renew"), 1)

		store.InjectOnce(fault{Meanwhile: driver.Listener.Wake}, "renew")
		elapse(ttl / 3)
		equal(t, "renewals after the first regular one", store.Count("renew"), 3)

		locktest.Lock(t, store.open(t), "taken")
		store.InjectOnce(fault{Meanwhile: driver.Listener.Wake}, "try")
		queue(t.Context(), locker, "taken")
		equal(t, "tries, the first lock's included", store.Count("try"), 3)
	})
}

func TestGrantThatIsDroppedOrStaleIsNotHandedOut(t *testing.T) {
	for name, f := range map[string]fault{"dropped": {Meanwhile: driver.Listener.Lost}, "stale": {Stale: true}} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
				store.InjectOnce(f, "try")
				locktest.Lasts(t, locktest.Lock(t, locker, "job"), 2*ttl)
				equal(t, "tries", store.Count("try"), 2)
			})
		})
	}
}

func TestGrantThatCrossesACancellationIsGivenBack(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		for _, do := range []func(context.Context, string, func(context.Context) error, ...distlock.LockOption) error{locker.Do, locker.TryDo, locker.Lead} {
			ctx, cancel := context.WithCancel(t.Context())
			store.InjectOnce(fault{Meanwhile: func(driver.Listener) { cancel() }}, "try")
			expect(t, do(ctx, "job", func(context.Context) error {
				t.Error("the function ran")
				return nil
			}), context.Canceled, distlock.ErrUnavailable)
			synctest.Wait()
			equal(t, "claims", store.Claims(), 0)
		}
	})
}
