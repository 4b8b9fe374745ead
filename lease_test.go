package distlock_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/simstore"
)

const validity = ttl - ttl/10

func TestStalledRenewalEndsTheLeaseBeforeTheStoreDoes(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		began := time.Now()
		lease := locktest.Lock(t, locker, "job")
		waiter := queue(t.Context(), store.open(t), "job")
		store.Inject(simstore.Stall, "renew")
		<-lease.Context().Done()
		equal(t, "told after", time.Since(began), validity)
		equal(t, "the cause", context.Cause(lease.Context()), distlock.ErrLost)
		locktest.Granted(t, waiter, ttl)
		equal(t, "the waiter got in after", time.Since(began), ttl)
		store.Heal()
		expect(t, lease.Unlock(t.Context()), distlock.ErrLost)
		equal(t, "claims", store.Claims(), 1)
	})
}

func TestValidityCountsFromTheRequestNotTheReply(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		store.Inject(fault{Back: 3 * time.Second})
		began := time.Now()
		lease := locktest.Lock(t, locker, "job")
		elapse(ttl / 3) // the first renewal was sent at a third of the TTL, and has been answered
		store.Inject(simstore.Outage)
		<-lease.Context().Done()
		equal(t, "told after", time.Since(began), ttl/3+validity)
	})
}

func TestLostLeaseIsReleasedWithoutUnlock(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		lease := locktest.Lock(t, locker, "job")
		store.Inject(simstore.LostReply, "renew") // so the store keeps the hold alive
		<-lease.Context().Done()
		store.Heal()
		elapse(ttl/10 - time.Nanosecond)
		equal(t, "claims within the margin", store.Claims(), 1)
		elapse(time.Nanosecond)
		equal(t, "claims", store.Claims(), 0)
	})
}

func TestLeaseSurvivesWhenOneRenewalInFourIsAnswered(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		lease := locktest.Lock(t, locker, "job")
		sent := 0
		store.InjectBy(func(string) fault {
			if sent++; sent%4 != 0 {
				return simstore.Stall
			}
			return fault{}
		})
		locktest.Lasts(t, lease, time.Hour)
	})
}

func TestSlowStoreGetsARenewalTwiceOnlyWhenTimeIsShort(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		store.Inject(fault{There: ttl / 7})
		lease := locktest.Lock(t, locker, "job")
		elapse(ttl * 10)
		equal(t, "renewals in ten TTLs", store.Count("renew"), 30)
		store.Inject(simstore.Stall)
		elapse(ttl / 2)
		store.Heal()
		locktest.Lasts(t, lease, ttl)
	})
}

func TestPermitsLeaveASlowStoreRoomForRenewals(t *testing.T) {
	for answer, pause := range map[time.Duration]time.Duration{
		ttl / 50: 0, ttl/50 + 100*time.Millisecond: 400 * time.Millisecond, 2 * time.Second: time.Second,
	} {
		simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
			store.Inject(fault{There: answer}, "try")
			var entering sync.WaitGroup
			began := time.Now()
			for range 3 {
				entering.Go(func() { locktest.Succeeds(locker.Semaphore("job", 3).Lock(t.Context()))(t) })
			}
			entering.Wait()
			equal(t, "three grants took", time.Since(began), 3*answer+2*pause)
		})
	}
}

func TestManyHoldsShareTheirRenewals(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		var leases []*distlock.Lease
		for i := range 1000 {
			leases = append(leases, locktest.Lock(t, locker, fmt.Sprint(i)))
			elapse(10 * time.Millisecond)
		}
		elapse(5 * ttl)
		for _, lease := range leases {
			must(t, lease.Context().Err())
		}
		if renewals := store.Count("renew"); renewals > 5*12+4 {
			t.Fatalf("%d renewals", renewals)
		}
	})
}

func TestEarlyDropIsReportedByRenewalOrUnlock(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		lease := locktest.Lock(t, locker, "job")
		store.Drop("job")
		locktest.Lost(t, lease, ttl/3+time.Nanosecond)
		expect(t, locker.Do(t.Context(), "job", func(context.Context) error {
			store.Drop("job")
			return nil
		}), distlock.ErrLost)
	})
}

func TestReportedLossKeepsTheClaimUntilUnlockOrTheMargin(t *testing.T) {
	// The notification leaves the hold in the store, as the loss of a part does.
	for name, lose := range map[string]func(*simulation){
		"a notification": func(store *simulation) { store.Inject(fault{Meanwhile: driver.Listener.Lost}, "renew") },
		"a renewal":      func(store *simulation) { store.Drop("job") },
	} {
		for _, stop := range []time.Duration{time.Second, ttl} {
			t.Run(fmt.Sprint(name, " and Unlock after ", stop), func(t *testing.T) {
				simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
					lease := locktest.Lock(t, locker, "job")
					waiter := queue(t.Context(), locker, "job")
					lose(store)
					locktest.Lost(t, lease, ttl/3+time.Nanosecond)
					told := time.Now()
					store.Heal()
					unlocked := make(chan error)
					time.AfterFunc(stop, func() { unlocked <- lease.Unlock(t.Context()) })
					locktest.Refused(t, locker, "job")
					elapse(min(stop, ttl/10) - time.Nanosecond)
					equal(t, "releases within the margin", store.Count("release"), 0)
					next := locktest.Granted(t, waiter, ttl)
					equal(t, "the local waiter got in after", time.Since(told), min(stop, ttl/10))
					expect(t, <-unlocked, distlock.ErrLost)
					must(t, next.Unlock(t.Context()))
					equal(t, "claims", store.Claims(), 0)
				})
			})
		}
	}
}

func TestMaxHoldEndsTheLeaseAndLaterTheHold(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		began := time.Now()
		lease, err := locker.Mutex("job", distlock.WithMaxHold(time.Hour)).Lock(t.Context())
		must(t, err)
		waiter := queue(t.Context(), locker, "job")
		<-lease.Context().Done()
		equal(t, "told after", time.Since(began), time.Hour)
		next := locktest.Granted(t, waiter, 2*ttl)
		equal(t, "released after", time.Since(began), time.Hour+ttl)
		expect(t, lease.Unlock(t.Context()), distlock.ErrLost)
		must(t, next.Unlock(t.Context()))

		expect(t, locker.Do(t.Context(), "job", func(ctx context.Context) error { <-ctx.Done(); return nil },
			distlock.WithMaxHold(time.Second)), distlock.ErrLost)
		equal(t, "claims", store.Claims(), 0)
	})
}

func TestUnlockWaitsWithAContextDerivedFromTheLease(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		store.Inject(fault{There: time.Second}, "release")
		for limit, want := range map[time.Duration]error{time.Minute: nil, time.Millisecond: context.DeadlineExceeded} {
			lease := locktest.Lock(t, locker, "job")
			ctx, cancel := context.WithTimeout(lease.Context(), limit)
			expect(t, lease.Unlock(ctx), want)
			cancel()
			must(t, lease.Unlock(t.Context()))
			equal(t, "claims", store.Claims(), 0)
		}
	})
}

func TestUnlockInAnOutageReturnsAndGoesOn(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		lease := locktest.Lock(t, locker, "job")
		store.Inject(simstore.Stall)
		expect(t, lease.Unlock(t.Context()), distlock.ErrUnavailable, context.DeadlineExceeded)
		store.Heal()
		elapse(6 * time.Second)
		equal(t, "claims", store.Claims(), 0)
	})
}

func TestDoReportsItsFunctionAndItsLease(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		failure := errors.New("out of stock")
		equal(t, "the error", locker.Do(t.Context(), "job", func(context.Context) error { return failure }), failure)

		ctx, cancel := context.WithCancel(t.Context())
		must(t, locker.Do(ctx, "job", func(ctx context.Context) error {
			cancel()
			expect(t, ctx.Err(), context.Canceled)
			elapse(3 * ttl)
			locktest.Refused(t, store.open(t), "job")
			return nil
		}))

		func() {
			defer func() { equal(t, "what was recovered", recover() == any(failure), true) }()
			_ = locker.Do(t.Context(), "job", func(context.Context) error { panic(failure) })
		}()
		equal(t, "claims after a panic", store.Claims(), 0)

		store.Inject(fault{There: ttl}, "release")
		must(t, locker.Do(t.Context(), "slow release", func(context.Context) error { return nil }))

		store.Inject(simstore.Outage, "renew")
		err := locker.Do(t.Context(), "job", func(ctx context.Context) error { <-ctx.Done(); return failure })
		expect(t, err, failure)
		expect(t, err, distlock.ErrLost)
	})
}

func TestCloseLeavesARunningFunctionItsLock(t *testing.T) {
	for name, work := range map[string]time.Duration{"returns late": 10 * time.Second, "hangs": time.Hour} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
				idle := locktest.Succeeds(locker.Mutex("idle").Lock(t.Context()))(t)
				result := make(chan error)
				go func() {
					result <- locker.Do(t.Context(), "job", func(context.Context) error { time.Sleep(work); return nil })
				}()
				elapse(time.Second)
				began := time.Now()
				if err := locker.Close(); err == nil || time.Since(began) > 5*time.Second {
					t.Fatalf("Close returned %v after %v", err, time.Since(began))
				}
				expect(t, idle.Unlock(t.Context()), distlock.ErrClosed)
				equal(t, "claims", store.Claims(), 1)
				elapse(ttl)
				equal(t, "claims", store.Claims(), 0)
				equal(t, "reported as lost", errors.Is(<-result, distlock.ErrLost), work > ttl)
			})
		})
	}
}

func TestCloseWaitsForAFunctionThatWindsUp(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		closed := make(chan error)
		must(t, locker.Do(t.Context(), "job", func(ctx context.Context) error {
			go func() { closed <- locker.Close() }()
			elapse(3 * time.Second)
			equal(t, "the cause", context.Cause(ctx), distlock.ErrClosed)
			locktest.Refused(t, store.open(t), "job")
			return nil
		}))
		must(t, <-closed)
		equal(t, "claims", store.Claims(), 0)
	})
}

func TestCloseIsPromptInAnOutage(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		locktest.Lock(t, locker, "held")
		store.Inject(simstore.Stall)
		front, behind := queue(t.Context(), locker, "job"), queue(t.Context(), locker, "job")
		elapse(5 * time.Second) // until a request has timed out, the store may only be slow
		began := time.Now()
		must(t, locker.Close())
		if took := time.Since(began); took > time.Second {
			t.Fatalf("Close took %v", took)
		}
		expect(t, (<-front).Err, distlock.ErrClosed)
		expect(t, (<-behind).Err, distlock.ErrClosed)
	})
}

func TestErrReadsTheClockWithoutWaitingForATimer(t *testing.T) {
	simulate(t, func(t *testing.T, _ *simulation, locker *distlock.Locker) {
		outer := locktest.Lock(t, locker, "outer")
		outer.FreezeTimer()
		wrapped, cancel := context.WithCancel(outer.Context())
		defer cancel()
		must(t, locker.Do(wrapped, "inner", func(ctx context.Context) error {
			elapse(validity)
			select {
			case <-outer.Context().Done():
				t.Fatal("a timer fired, so this test shows nothing")
			default:
			}
			equal(t, "the cause", context.Cause(ctx), distlock.ErrLost)
			token, _ := distlock.TokenFrom(ctx, "outer")
			equal(t, "the outer token", token, outer.Token())
			return nil
		}))
	})
}

func TestLateRenewalOrUnlockFindsTheLossWithoutATimer(t *testing.T) {
	for _, answeredLate := range []bool{false, true} {
		simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
			lease := locktest.Lock(t, locker, "job")
			lease.DisableTimer()
			began := time.Now()
			store.InjectBy(func(operation string) fault {
				if left := validity - time.Since(began); answeredLate && operation == "renew" && left < ttl/4 {
					return fault{Back: left + time.Nanosecond}
				}
				return simstore.Stall
			})
			elapse(validity + time.Nanosecond)
			expect(t, lease.Unlock(t.Context()), distlock.ErrLost)
			equal(t, "the cause", context.Cause(lease.Context()), distlock.ErrLost)
		})
	}
}

func TestRefusedReleaseIsReportedAndRetriedRarely(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		store.Inject(simstore.Refusal, "release")
		began := time.Now()
		var lease *distlock.Lease
		for i := range 20 {
			lease = locktest.Lock(t, locker, fmt.Sprint(i))
			expect(t, lease.Unlock(t.Context()), simstore.ErrDenied, distlock.ErrUnavailable)
		}
		equal(t, "time taken", time.Since(began), 0)
		elapse(time.Hour)
		if releases := store.Count("release"); releases > 2000 {
			t.Errorf("%d releases in an hour", releases)
		}
		store.Heal()
		elapse(time.Minute)
		equal(t, "claims", store.Claims(), 0)
		must(t, lease.Unlock(t.Context()))
	})
}

func TestCloseRetriesARefusedReleaseAtOnce(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		store.Inject(simstore.Refusal, "release")
		expect(t, locktest.Lock(t, locker, "job").Unlock(t.Context()), simstore.ErrDenied)
		elapse(time.Hour)
		store.Heal()
		must(t, locker.Close())
		equal(t, "claims", store.Claims(), 0)
	})
}

// A probingContext reports whenever it is called while the Locker's mutex is held.
type probingContext struct {
	context.Context
	probe func()
}

func (c probingContext) Done() <-chan struct{} { c.probe(); return c.Context.Done() }
func (c probingContext) Value(key any) any     { c.probe(); return c.Context.Value(key) }

func TestUsersContextIsNeverCalledUnderTheLockersMutex(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		ctx := probingContext{t.Context(), func() {
			if !locker.MutexComesFree() {
				t.Error("a slow context would stall every lease of the Locker")
			}
		}}
		must(t, locker.Do(ctx, "job", func(context.Context) error { return nil }))
		must(t, locker.Lead(ctx, "job", func(context.Context) error { return nil }))
		must(t, locktest.Succeeds(locker.MultiMutex([]string{"a", "b"}).Lock(ctx))(t).Unlock(ctx))
		store.Inject(simstore.Stall)
		waiter := queue(ctx, locker, "job")
		must(t, locker.Close())
		expect(t, (<-waiter).Err, distlock.ErrClosed)
	})
}
