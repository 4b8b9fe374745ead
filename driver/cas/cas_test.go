package cas_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/driver/cas"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/simstore"
)

const (
	ttl               = 6 * time.Second
	subscriptionLasts = 2 * ttl
)

type server = simstore.Records

// open returns a Locker whose requests and replies each take that long.
func open(t *testing.T, s *server, delay time.Duration) (*distlock.Locker, *simstore.Link) {
	link := new(simstore.Link)
	locker := locktest.New(t, s.Connector(link), distlock.WithTTL(ttl))
	link.Inject(simstore.Fault{There: delay, Back: delay})
	return locker, link
}

func TestInsertThatLandsAfterItsWithdrawalHoldsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := new(server)
		slow, link := open(t, s, 0)
		link.Inject(simstore.Fault{There: ttl * 3 / 4})
		other, _ := open(t, s, 0)
		if _, err := slow.Mutex("job").Lock(locktest.Within(t, time.Second)); !errors.Is(err, context.DeadlineExceeded) {
			t.Fatal(err)
		}
		link.Heal()
		time.Sleep(ttl/2 - time.Second + time.Millisecond) // the request has timed out, and the claim has been withdrawn
		locktest.Cycle(t, other, "job")
		time.Sleep(ttl / 3)
		locktest.Succeeds(other.Mutex("job").TryLock(t.Context()))(t)
	})
}

func TestOneTryLockGetsPastADeadHolderOnAClockWithWholeSeconds(t *testing.T) {
	for fraction := range 10 {
		synctest.Test(t, func(t *testing.T) {
			s := &server{Tick: time.Second}
			s.StepClock(time.Duration(fraction) * time.Second / 10)
			holder, link := open(t, s, time.Millisecond)
			lease := locktest.Lock(t, holder, "job")
			link.Inject(simstore.Stall)
			began := time.Now()
			for ; ; time.Sleep(time.Second / 10) {
				oneShot, _ := open(t, s, 0)
				if _, err := oneShot.Mutex("job").TryLock(t.Context()); err == nil {
					break
				} else if time.Since(began) > ttl+2*s.Tick {
					t.Fatal(err)
				}
				locktest.Must(t, oneShot.Close())
			}
			if lease.Context().Err() == nil {
				t.Error("the holder was not told first")
			}
		})
	}
}

// The step makes the holder's estimate of the clock, and so the deadline that it writes, too early.
func TestHolderIsToldFirstEvenIfTheClockSteppedBeforeItsGrant(t *testing.T) {
	for trial := range 40 {
		synctest.Test(t, func(t *testing.T) {
			s := &server{Tick: time.Duration(trial%2) * time.Second}
			s.StepClock(time.Duration(trial%7) * time.Second / 7)
			holder, link := open(t, s, 0)
			other, _ := open(t, s, 0)
			s.StepClock(time.Duration(trial) * time.Second / 15)
			lease := locktest.Lock(t, holder, "job")
			link.Inject(simstore.Stall)
			locktest.Lost(t, lease, ttl)
			time.Sleep(ttl/10 - time.Millisecond) // the holder's time to stop
			locktest.Refused(t, other, "job")
			locktest.Cycle(t, other, "job")
		})
	}
}

func TestSlowRenewalDoesNotUndoALaterOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &server{NoHints: true}
		locker, link := open(t, s, 0)
		other, _ := open(t, s, 0)
		kit := locker.Driver()
		claim := locktest.Succeeds(kit.NewClaim(driver.Request{Name: "job", ID: strings.Repeat("a", 32), Listener: locktest.Deaf{}}))(t)
		locktest.Succeeds(claim.Try(t.Context(), false))(t)
		waiter := locktest.Start(t.Context(), other, "job") // changes the record, so the renewal has to read it
		synctest.Wait()
		link.InjectOnce(simstore.Fault{There: time.Second}, "read")
		go kit.Renew(t.Context(), []driver.Claim{claim})
		time.Sleep(time.Second / 2)
		later := kit.Renew(t.Context(), []driver.Claim{claim})[0]
		if time.Sleep(time.Until(later.Expires) - time.Millisecond); later.Err != nil || len(waiter) > 0 {
			t.Errorf("the hold did not last until its renewal's expiry: %+v", later)
		}
	})
}

func TestReleaseBetweenTwoSubscriptionsIsNoticed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &server{Subscriptions: subscriptionLasts}
		holder, _ := open(t, s, 0)
		other, _ := open(t, s, 0)
		lease := locktest.Lock(t, holder, "job")
		time.Sleep(time.Second) // keeps the waiter's heartbeats away from the end of the subscription
		waiter := locktest.Start(t.Context(), other, "job")
		time.Sleep(subscriptionLasts - time.Second + time.Millisecond)
		locktest.Must(t, lease.Unlock(t.Context()))
		locktest.Granted(t, waiter, 100*time.Millisecond)
	})
}

func TestClockThatSteps(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := new(server)
		holder, _ := open(t, s, 0)
		other, _ := open(t, s, 0)
		lease := locktest.Lock(t, holder, "job")
		s.StepClock(-time.Hour)
		locktest.Lasts(t, lease, 3*ttl)
		locktest.Refused(t, other, "job")

		s.StepClock(2 * time.Hour)
		next := locktest.Lock(t, other, "job")
		locktest.Lost(t, lease, ttl/3+time.Millisecond)
		if locktest.Lasts(t, next, 3*ttl); next.Token() <= lease.Token() {
			t.Errorf("token %d came after %d", next.Token(), lease.Token())
		}
	})
}

func TestHolderIsToldWhenTheStoreGoesBackToBeforeItsGrant(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := new(server)
		first, _ := open(t, s, 0)
		second, _ := open(t, s, 0)
		lease := locktest.Lock(t, first, "job")
		waiter := locktest.Start(t.Context(), second, "job")
		synctest.Wait()
		_, restore := s.Backup()
		locktest.Must(t, lease.Unlock(t.Context()))
		lease = locktest.Granted(t, waiter, time.Second)
		restore()
		locktest.Lost(t, lease, ttl/3)
	})
}

func TestEveryHandoffIsPromptAsAQueueDrains(t *testing.T) {
	for subscriptions, limit := range map[time.Duration]time.Duration{0: 150 * time.Millisecond, subscriptionLasts: 20 * time.Millisecond} {
		synctest.Test(t, func(t *testing.T) {
			s := &server{Subscriptions: subscriptions}
			first, _ := open(t, s, time.Millisecond)
			lease := locktest.Lock(t, first, "job")
			var waiters []<-chan locktest.Outcome
			for range 20 {
				locker, _ := open(t, s, time.Millisecond)
				waiters = append(waiters, locktest.Start(t.Context(), locker, "job"))
				time.Sleep(17 * time.Millisecond)
			}
			time.Sleep(3 * ttl)
			for _, next := range waiters {
				locktest.Must(t, lease.Unlock(t.Context()))
				lease = locktest.Granted(t, next, limit)
			}
		})
	}
}

func TestRequestsAreFewAndShared(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := new(server)
		holder, holderLink := open(t, s, time.Millisecond)
		waiter, waiterLink := open(t, s, time.Millisecond)
		expect := func(what string, on *simstore.Link, most int, do func()) {
			t.Helper()
			before := on.Count()
			if do(); on.Count()-before > most {
				t.Errorf("%s took %d requests, want at most %d", what, on.Count()-before, most)
			}
		}
		startAll := func(locker *distlock.Locker) {
			for i := range 100 {
				locktest.Start(t.Context(), locker, fmt.Sprint(i))
			}
			time.Sleep(20 * time.Millisecond)
		}
		expect("a lone cycle", holderLink, 2, func() { locktest.Cycle(t, holder, "job") })
		expect("100 locks", holderLink, 2, func() { startAll(holder) })
		expect("a refusal", waiterLink, 2, func() { locktest.Refused(t, waiter, "99") })
		startAll(waiter)
		time.Sleep(time.Second / 4) // until then the waiters do not know that the queues stand still
		expect("a second of 100 waiters", waiterLink, 20, func() { time.Sleep(time.Second) })
	})
}

func TestRecordsOfADeadProcessAreSwept(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := new(server)
		dead, link := open(t, s, 0)
		survivor, _ := open(t, s, 0)
		for i := range 200 {
			locktest.Lock(t, dead, fmt.Sprint(i))
		}
		link.Inject(simstore.Stall)
		lease := locktest.Lock(t, survivor, "1 live")
		locktest.Lasts(t, lease, 3*ttl)
		if records, _ := s.Backup(); records != 1 {
			t.Errorf("%d records are left, want 1", records)
		}
	})
}

type timeless struct{ cas.Store }

func (timeless) List(context.Context, string, string) (cas.Reply, error) { return cas.Reply{}, nil }
func (timeless) Close(context.Context) error                             { return nil }

func TestStoreThatCannotKeepTimeIsRefused(t *testing.T) {
	for want, tick := range map[string]time.Duration{"choose 8s or more": 2 * time.Second, "its clock's time": 0} {
		if _, err := cas.New(t.Context(), timeless{}, driver.Config{TTL: ttl}, cas.Options{Tick: tick}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
