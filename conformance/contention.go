package conformance

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/timing"
)

// distance is the delay of a distant client, each way. Near clients change a queue more often than that.
const distance = 20 * time.Millisecond

var contention = property{"Contention", []check{
	{"DistantHolderKeepsItsLease", partitions, func(f *fixture) {
		far, near := f.openShortTTL(), f.open()
		lease := f.lock(far, name)
		far.link.Delay(distance)
		f.repeat(func(ctx context.Context) error {
			_, err := near.Mutex(name, distlock.WithWait(distance)).Lock(ctx)
			if err == nil && lease.Context().Err() == nil {
				return errors.New("two holders at once")
			} else if errors.Is(err, distlock.ErrLocked) {
				return nil
			}
			return err
		})
		f.staysHeld(lease, f.TTL)
	}},
	{"DistantWaiterGetsItsTurn", allOf(network, fair), func(f *fixture) {
		far := f.open()
		lease := f.lock(far, name)
		for range 3 {
			near := f.open()
			f.repeat(func(ctx context.Context) error {
				return near.Do(ctx, name, func(context.Context) error { time.Sleep(distance / 2); return nil })
			})
		}
		f.awaitClaims(4)
		f.unlock(lease)
		far.link.Delay(distance)
		for range 2 {
			f.unlock(f.awaitGrant(f.start(f.Context(), far), prompt))
		}
	}},
	{"CrowdOfWaitersIsServed", always, func(f *fixture) {
		const waiters = 8
		lease := f.lock(f.openShortTTL(), name)
		served := make(chan int, waiters)
		var outcomes [waiters]outcome
		ordered := f.guarantees.Fair
		for place := range waiters {
			waiter := f.start(f.Context(), f.openShortTTL())
			go func() { outcomes[place] = <-waiter; served <- place }()
			if ordered {
				f.awaitClaims(place + 2)
			}
		}
		f.staysHeld(lease, f.TTL)
		for turn := range waiters {
			f.unlock(lease)
			place := receive(f, "the next waiter is served", served, prompt)
			f.must(outcomes[place].err)
			if ordered && place != turn {
				timing.Miss(f.T, "waiter %d was served in turn %d, so a healthy waiter has lost its place", place, turn)
			}
			f.expectRising(lease.Token(), outcomes[place].lease.Token())
			lease = outcomes[place].lease
		}
	}},
	{"CrowdOfReadersKeepsItsLeases", hasReaders, func(f *fixture) {
		var waiters []<-chan outcome
		for i := range 4 {
			c := f.openShortTTL()
			if i == 0 {
				c.link.Delay(distance)
			}
			for range 6 {
				waiters = append(waiters, f.startOn(f.Context(), c.RWMutex(name).RLock))
			}
		}
		var leases []*distlock.Lease
		for _, waiter := range waiters {
			leases = append(leases, f.awaitGrant(waiter, timeout))
		}
		f.staysHeld(leases[0], f.TTL)
		concurrently(leases, func(lease *distlock.Lease) { _ = lease.Unlock(f.Context()) })
		for _, lease := range leases {
			f.expect("the lease's cause", context.Cause(lease.Context()), distlock.ErrUnlocked)
		}
	}},
}}

// repeat calls use again and again until the check ends. It goes on after errors that a pause can cause.
func (f *fixture) repeat(use func(context.Context) error) {
	var running sync.WaitGroup
	f.Cleanup(running.Wait)
	running.Go(func() {
		for ctx := f.Context(); ctx.Err() == nil; {
			if err := use(ctx); err != nil && ctx.Err() == nil && !errors.Is(err, distlock.ErrUnavailable) {
				f.Error(err)
				return
			}
		}
	})
}
