package conformance

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/timing"
)

var deadlockFreedom = property{"DeadlockFreedom", []check{
	{"KilledHolder", processes, func(f *fixture) { f.checkDeadHolder((*child).kill) }},
	{"FrozenHolder", freezing, func(f *fixture) { f.checkDeadHolder((*child).freeze) }},
	{"CutOffHolder", partitions, func(f *fixture) {
		a, b := f.openShortTTL(), f.open()
		f.lock(a, name)
		waiter := f.enqueue(b, 2)
		a.link.Blackhole()
		f.awaitGrant(waiter, f.recovery())
	}},
	{"KilledWaiters", processes, func(f *fixture) { f.checkDeadWaiters((*child).kill) }},
	{"FrozenWaiters", freezing, func(f *fixture) { f.checkDeadWaiters((*child).freeze) }},
}}

func (f *fixture) checkDeadHolder(stop func(*child)) {
	b := f.open()
	holder := f.spawnHolder(plain)
	waiter := f.enqueue(b, 2)
	stop(holder)
	f.expectRising(holder.token, f.awaitGrant(waiter, f.recovery()).Token())
}

func (f *fixture) checkDeadWaiters(stop func(*child)) {
	const dead = 8
	a, b := f.open(), f.open()
	lease := f.lock(a, name)
	waiters := f.spawn(task{Waiters: dead})
	waiters.proceed()
	f.awaitClaims(1 + dead)
	stop(waiters)
	waiter := f.start(f.Context(), b)
	f.unlock(lease)
	f.awaitGrant(waiter, f.recovery())
}

var ownerOnlyRelease = property{"OwnerOnlyRelease", []check{
	{"UnlockAfterTheStoreDroppedIt", always, func(f *fixture) {
		a, b, c := f.open(), f.open(), f.open()
		stale := f.lock(a, name)
		f.must(f.Drop(f.Context(), f.prefix, name))
		successor := f.lock(b, name)
		f.expect("a stale Unlock", stale.Unlock(f.Context()), distlock.ErrLost)
		f.must(a.Close())
		f.expectRefused(c, name)
		f.unlock(successor)
	}},
	{"WithdrawnWaiter", always, func(f *fixture) {
		a, b := f.open(), f.open()
		lease := f.lock(a, name)
		f.expect("Lock", f.waitInVain(b), distlock.ErrLocked)
		f.must(b.Close())
		f.expectRefused(f.open(), name)
		f.unlock(lease)
	}},
	{"ReleaseThatArrivesLate", partitions, func(f *fixture) {
		a, b, c := f.openShortTTL(), f.open(), f.open()
		lease := f.lock(a, name)
		a.link.Blackhole()
		f.expect("Unlock", lease.Unlock(f.within(50*time.Millisecond)), context.DeadlineExceeded)
		successor := f.lock(b, name)
		a.link.Heal()
		f.cycle(a, "reconnected")
		f.must(a.Close())
		f.expectRefused(c, name)
		f.unlock(successor)
	}},
	{"HolderThatWasFrozen", freezing, func(f *fixture) {
		b, c := f.open(), f.open()
		holder := f.spawnHolder(plain)
		holder.freeze()
		successor := f.awaitGrant(f.start(f.Context(), b), timeout)
		holder.proceed()
		holder.thaw()
		holder.expectOutput(distlock.ErrLost.Error())
		holder.expectOutput("true")
		holder.expectOutput("") // the child has closed its Locker and exited
		f.expectRefused(c, name)
		f.unlock(successor)
	}},
}}

type valueKey struct{}

var renewal = property{"Renewal", []check{
	{"ExpiredLockIsNotRetaken", freezing, func(f *fixture) {
		b := f.open()
		holder := f.spawnHolder(plain)
		holder.freeze()
		f.expectRising(holder.token, f.cycle(b, name))
		holder.thaw()
		f.staysHeld(f.lock(b, "meanwhile"), f.TTL/2) // lets the child send its overdue renewal
		lease, err := b.Mutex(name).TryLock(f.Context())
		f.must(err)
		holder.proceed()
		holder.expectOutput(distlock.ErrLost.Error())
		f.unlock(lease)
	}},
	{"HolderOutlastsItsTTLAndItsContext", always, func(f *fixture) {
		a, b := f.openShortTTL(), f.openShortTTL()
		ctx, cancel := context.WithTimeout(context.WithValue(f.Context(), valueKey{}, "kept"), timeout)
		lease, err := unlockingAtClose(ctx, a.Mutex(name).Lock)
		cancel()
		f.must(err)
		if _, limited := lease.Context().Deadline(); limited || lease.Context().Value(valueKey{}) != "kept" {
			f.Fatal("the lease's context must keep the values of Lock's, and nothing else")
		}
		waiter := f.enqueue(b, 2)
		f.staysHeld(lease, 3*f.TTL)
		if len(waiter) > 0 && lease.Context().Err() == nil {
			f.Fatalf("the waiter stopped waiting: %+v", <-waiter)
		}
		f.unlock(lease)
		// The time that the waiter spent in the queue must not shorten its lease.
		f.staysHeld(f.awaitGrant(waiter, prompt), f.TTL/2)
	}},
	{"HolderOutlastsACutConnection", func(g distlock.Guarantees) bool { return g.SurvivesReconnect }, func(f *fixture) {
		a, b := f.openShortTTL(), f.open()
		lease := f.lock(a, name)
		a.link.Cut()
		a.link.Heal()
		f.staysHeld(lease, f.TTL)
		a.link.LoseReply(0)
		f.staysHeld(lease, 2*f.TTL)
		f.expectExcluded(b, lease)
		f.unlock(lease)
	}},
}}

var toldFirst = property{"ToldFirst", []check{
	{"Blackhole", partitions, func(f *fixture) { f.checkToldFirst(0) }},
	{"DroppedReplies", partitions, func(f *fixture) {
		a := f.openShortTTL()
		lease := f.lock(a, name)
		a.link.DropReplies()
		f.awaitEnd(lease.Context(), distlock.ErrLost, f.TTL+prompt)
		a.link.Heal()
		f.awaitFree(f.open())
	}},
	{"BlackholeOnASlowLink", partitions, func(f *fixture) { f.checkToldFirst(f.TTL / 40) }},
	{"Cut", network, func(f *fixture) {
		a := f.open() // the closed connection must report the loss, not a failed renewal
		if a.Guarantees().SurvivesReconnect {
			a = f.openShortTTL()
		}
		lease := f.lock(a, name)
		a.link.Cut()
		f.awaitEnd(lease.Context(), distlock.ErrLost, f.TTL+prompt)
	}},
	{"DroppedByTheStore", always, func(f *fixture) {
		a := f.openShortTTL()
		before, lease, after := f.lock(a, "a"), f.lock(a, name), f.lock(a, "z") // they are renewed together
		f.staysHeld(lease, f.TTL/8)
		f.must(f.Drop(f.Context(), f.prefix, name))
		f.awaitDropped(lease)
		_, _ = before.Unlock(f.Context()), after.Unlock(f.Context()) // a store may have dropped them too
		f.take(f.open().MultiMutex([]string{"a", "z"}).Lock)
		f.expectRising(lease.Token(), f.cycle(a, name))
		f.awaitFree(f.open())
	}},
}}

// awaitDropped waits until a holder with a short TTL is told that the store has dropped its hold.
func (f *fixture) awaitDropped(lease *distlock.Lease) {
	f.Helper()
	f.awaitEnd(lease.Context(), distlock.ErrLost, f.TTL/3+prompt)
	err := lease.Unlock(f.Context())
	f.expect("Unlock", err, distlock.ErrLost)
	if strings.Contains(err.Error(), "could not be renewed") {
		timing.Miss(f.T, "the holder was not told at its next renewal: %v", err)
	}
}

func (f *fixture) checkToldFirst(delay time.Duration) {
	a, b := f.openShortTTL(), f.open()
	f.cycle(a, name)
	a.link.Delay(delay)
	lease := f.lock(a, name)
	told := make(chan error, 1)
	go func() {
		told <- b.Do(f.Context(), name, func(context.Context) error {
			select {
			case <-lease.Context().Done(): // not Err, which would read the clock
				return nil
			default:
			}
			if lease.Context().Err() != nil {
				return fmt.Errorf("%w, but the holder's timer had not fired when the waiter got the lock", distlock.ErrLost)
			}
			f.Error("the waiter has the lock, and the holder has not been told")
			return nil
		})
	}()
	f.awaitClaims(2)
	f.staysHeld(lease, f.TTL/2)
	a.link.Blackhole()
	f.must(receive(f, "the waiter gets the lock", told, timeout))
	f.awaitEnd(lease.Context(), distlock.ErrLost, prompt)

	a.link.Heal()
	again := f.lock(a, name)
	f.expectRising(lease.Token(), again.Token())
	f.expect("the lost lease's Unlock", lease.Unlock(f.Context()), distlock.ErrLost)
	f.staysHeld(again, f.TTL)
	f.unlock(again)
}
