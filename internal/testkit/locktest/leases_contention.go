package locktest

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/timing"
)

// A Fleet opens Lockers on one store, each with that delay in either direction.
type Fleet func(t *testing.T, ttl, delay time.Duration) *distlock.Locker

const (
	contendedTTL = 3 * time.Second
	distant      = 20 * time.Millisecond
)

// FleetAt opens url, with a prefix for each test.
func FleetAt(url string) Fleet {
	return func(t *testing.T, ttl, delay time.Duration) *distlock.Locker {
		options := []distlock.Option{distlock.WithTTL(ttl), distlock.WithPrefix(t.Name())}
		if delay == 0 {
			return Open(t, url, options...)
		}
		locker, link := OpenLinked(t, url, options...)
		link.Delay(delay)
		return locker
	}
}

// HoldsUnderContention runs every case at full size, one at a time. The server needs room for 600 connections.
func (open Fleet) HoldsUnderContention(t *testing.T) {
	timing.Run(t, "DistantHolder", func(t *testing.T) { open.DistantHolder(t, contendedTTL, 1) })
	timing.Run(t, "DistantHolderAtTheDefaultTTL", func(t *testing.T) { open.DistantHolder(t, 30*time.Second, 20) })
	timing.Run(t, "DistantWaiter", func(t *testing.T) { open.DistantWaiter(t, 20, 20) })
	timing.Run(t, "Waiters", func(t *testing.T) { open.Waiters(t, 50) })
	timing.Run(t, "Crowd", func(t *testing.T) { open.Crowd(t, 199) })
	timing.Run(t, "Readers", func(t *testing.T) { open.Sharers(t, 50, 10, 0) })
	timing.Run(t, "Permits", func(t *testing.T) { open.Sharers(t, 50, 10, 500) })
}

// keepBusy has that many near Lockers repeat a call until the test ends.
func (open Fleet) keepBusy(t *testing.T, ttl time.Duration, lockers int, call func(*distlock.Locker) error) {
	var busy sync.WaitGroup
	for range lockers {
		locker := open(t, ttl, 0)
		busy.Go(func() {
			for t.Context().Err() == nil {
				if err := call(locker); err != nil && t.Context().Err() == nil {
					t.Error(err)
					return
				}
			}
		})
	}
	t.Cleanup(busy.Wait)
}

// DistantHolder checks that near Lockers, which keep joining and leaving the queue, do not cost a holder its lease.
func (open Fleet) DistantHolder(t *testing.T, ttl time.Duration, near int) {
	lease := Lock(t, open(t, ttl, distant), "job")
	open.keepBusy(t, ttl, near, func(locker *distlock.Locker) error {
		_, err := locker.Mutex("job", distlock.WithWait(10*time.Millisecond)).Lock(t.Context())
		if err == nil {
			return errors.New("a near Locker got the lock")
		} else if errors.Is(err, distlock.ErrLocked) || errors.Is(err, distlock.ErrUnavailable) {
			return nil
		}
		return err
	})
	Lasts(t, lease, max(ttl, 2*contendedTTL))
}

// DistantWaiter checks that three near Lockers, which take turns of 5 ms, get at most most
// for each turn of a distant one.
func (open Fleet) DistantWaiter(t *testing.T, turns, most int64) {
	var near atomic.Int64
	far := open(t, contendedTTL, distant)
	Cycle(t, far, "job")
	open.keepBusy(t, contendedTTL, 3, func(locker *distlock.Locker) error {
		return locker.Do(t.Context(), "job", func(context.Context) error {
			near.Add(1)
			time.Sleep(5 * time.Millisecond) // work
			return nil
		})
	})
	before := near.Load()
	for range turns {
		Cycle(t, far, "job")
	}
	others := near.Load() - before
	if t.Logf("%d turns of the distant Locker, and %d of the near ones", turns, others); others > most*turns {
		t.Fail()
	}
}

// inFrontOf returns a holder with its lease, and that many other Lockers.
func (open Fleet) inFrontOf(t *testing.T, count int) (*distlock.Locker, *distlock.Lease, []*distlock.Locker) {
	holder, lockers := open(t, contendedTTL, 0), make([]*distlock.Locker, count)
	for i := range lockers {
		lockers[i] = open(t, contendedTTL, 0)
	}
	return holder, Lock(t, holder, "job"), lockers
}

// Waiters checks that a holder keeps its lease in front of that many Lockers, and that those are served in order.
func (open Fleet) Waiters(t *testing.T, count int) {
	holder, lease, lockers := open.inFrontOf(t, count)
	var waiters []<-chan Outcome
	for _, locker := range lockers {
		waiters = append(waiters, Start(t.Context(), locker, "job"))
		Eventually(t, "the waiter has queued", func() bool {
			return len(Succeeds(holder.Inspect(t.Context(), "job"))(t).Waiters) == len(waiters)
		})
	}
	Lasts(t, lease, 2*contendedTTL)
	for _, next := range waiters {
		Must(t, lease.Unlock(t.Context()))
		lease = Granted(t, next, Timeout)
	}
}

// Crowd is like Waiters, for so many that their heartbeats can overload the server.
// Waiters then give way to the holder and may lose their places, so any order passes.
func (open Fleet) Crowd(t *testing.T, count int) {
	_, lease, lockers := open.inFrontOf(t, count)
	served := make(chan Outcome, count)
	for _, locker := range lockers {
		go func() { served <- <-Start(t.Context(), locker, "job") }()
		time.Sleep(2 * distant) // the time between two arrivals
	}
	Lasts(t, lease, 2*contendedTTL)
	for range count {
		Must(t, lease.Unlock(t.Context()))
		next := Granted(t, served, Timeout)
		if next.Token() <= lease.Token() {
			t.Fatalf("token %d came after %d", next.Token(), lease.Token())
		}
		lease = next
	}
}

// Sharers checks that readers, or with a positive number permits, arrive at once, hold together and keep their leases.
func (open Fleet) Sharers(t *testing.T, lockers, each, permits int) {
	var locks []func(context.Context) (*distlock.Lease, error)
	for range lockers {
		locker := open(t, contendedTTL, 0)
		lock := locker.RWMutex("job").RLock
		if permits > 0 {
			lock = locker.Semaphore("job", permits).Lock
		}
		for range each {
			locks = append(locks, lock)
		}
	}
	var (
		entering, running sync.WaitGroup
		failed            atomic.Int64
		first             error
	)
	entering.Add(len(locks))
	for _, lock := range locks {
		running.Go(func() {
			lease, err := lock(Within(t, Timeout))
			entering.Done()
			if entering.Wait(); err == nil {
				time.Sleep(2 * contendedTTL) // work
				err = lease.Unlock(t.Context())
			}
			if err != nil && failed.Add(1) == 1 {
				first = err
			}
		})
	}
	running.Wait()
	if first != nil {
		timing.Miss(t, "%d of %d failed, the first with: %v", failed.Load(), len(locks), first)
	}
}
