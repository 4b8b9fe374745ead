package conformance

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock"
)

// awaitBusy waits until a waiter holds back later readers.
func (f *fixture) awaitBusy(try lockFunc) {
	f.Helper()
	f.eventually("a later reader is held back", prompt, func() bool {
		err := withLock(f.Context(), try, func(context.Context) error { return nil })
		if !errors.Is(err, distlock.ErrLocked) {
			f.must(err)
		}
		return err != nil
	})
}

var readers = property{"Readers", []check{
	{"ShareAndKeepAWriterOut", hasReaders, func(f *fixture) {
		a, b, writer := f.open(), f.open(), f.open()
		before := f.cycle(writer, name)
		var leases []*distlock.Lease
		for _, c := range []client{a, a, b, a, b} {
			leases = append(leases, f.take(c.RWMutex(name).TryRLock))
		}
		for _, lease := range leases {
			if lease.Token() != 0 {
				f.Fatalf("a reader has the token %d", lease.Token())
			}
			f.expectRefused(writer, name)
			f.expectBusy("a writer among its own readers", a.RWMutex(name).TryLock)
			f.unlock(lease)
			f.unlock(lease)
		}
		lease := f.take(writer.RWMutex(name).TryLock)
		f.expectRising(before, lease.Token())
		f.expectRefused(a, name)
		f.expectBusy("a reader while a writer holds the lock", a.RWMutex(name).TryRLock)
		f.expectBusy("a reader while its own Locker writes", writer.RWMutex(name).TryRLock)
		f.unlock(lease)
		f.awaitNothingStored()
	}},
	{"WaitingWriterHoldsBackLaterReaders", hasReaders, func(f *fixture) {
		a, b, writer := f.open(), f.open(), f.open()
		first := f.take(a.RWMutex(name).RLock)
		if !f.guarantees.Fair { // a writer that wins a server which the reader has not reached yet leaves a quorum's queues for a moment
			f.staysHeld(first, settle)
		}
		writing := f.enqueue(writer, 2)
		f.awaitBusy(b.RWMutex(name).TryRLock)
		f.expectBusy("a reader whose Locker reads already", a.RWMutex(name).TryRLock)
		var later []<-chan outcome
		for _, c := range []client{a, a, b, b, writer} {
			later = append(later, f.startOn(f.Context(), c.RWMutex(name).RLock))
		}
		f.expectWaiting("the writer", writing)
		f.unlock(first)
		lease := f.awaitGrant(writing, prompt)
		f.expectWaiting("a later reader", later[0])
		f.unlock(lease)
		for _, reader := range later {
			f.awaitGrant(reader, prompt)
		}
	}},
	{"WriterThatLeavesLetsReadersIn", hasReaders, func(f *fixture) {
		a, b := f.open(), f.open()
		f.take(a.RWMutex(name).RLock)
		ctx, leave := context.WithCancel(f.Context())
		defer leave()
		f.start(ctx, f.open())
		f.awaitBusy(b.RWMutex(name).TryRLock)
		reader := f.startOn(f.Context(), b.RWMutex(name).RLock)
		f.expectWaiting("the later reader", reader)
		leave()
		f.awaitGrant(reader, prompt)
	}},
	{"AreServedInOrderWithWriters", allOf(hasReaders, fair), func(f *fixture) {
		a, both := f.open(), f.open()
		lease := f.lock(a, name)
		early := f.startOn(f.Context(), both.RWMutex(name).RLock)
		f.awaitClaims(2)
		writing := f.enqueue(f.open(), 3)
		late := f.startOn(f.Context(), both.RWMutex(name).RLock)
		f.awaitClaims(4)
		for _, next := range []<-chan outcome{early, writing} {
			f.unlock(lease)
			lease = f.awaitGrant(next, prompt)
			f.expectWaiting("the last reader", late)
		}
		f.unlock(lease)
		f.awaitGrant(late, prompt)
	}},
	{"StreamDoesNotStarveAWriter", hasReaders, func(f *fixture) {
		var inside, reads atomic.Int32
		a, b, writer := f.open(), f.open(), f.open()
		for _, c := range []client{a, a, a, b, b, b} {
			f.repeat(func(ctx context.Context) error {
				return withLock(ctx, c.RWMutex(name).RLock, func(context.Context) error {
					defer inside.Add(-1)
					inside.Add(1)
					time.Sleep(40 * time.Millisecond) // makes the readers overlap
					reads.Add(1)
					return nil
				})
			})
		}
		for range 3 {
			before := reads.Load()
			f.eventually("the readers go on", timeout, func() bool { return reads.Load() > before+6 && inside.Load() > 1 })
			lease := f.awaitGrant(f.start(f.Context(), writer), prompt)
			f.staysHeld(lease, 20*time.Millisecond)
			if inside.Load() != 0 {
				f.Fatal("a reader is inside with the writer")
			}
			f.unlock(lease)
		}
	}},
	{"CrashedOneIsNotKeptAliveByTheRest", allOf(hasReaders, processes), func(f *fixture) {
		a, writer := f.openShortTTL(), f.open()
		f.spawnHolder(asReader).kill()
		live := f.take(a.RWMutex(name).RLock)
		writing := f.start(f.Context(), writer)
		f.staysHeld(live, f.recovery())
		if len(writing) > 0 && live.Context().Err() == nil {
			f.Fatalf("the writer stopped waiting: %+v", <-writing)
		}
		f.unlock(live)
		f.awaitGrant(writing, prompt)
	}},
	{"ShortOneDoesNotCutALongOneShort", allOf(hasReaders, partitions), func(f *fixture) {
		long, short := f.take(f.open().RWMutex(name).RLock), f.openShortTTL()
		lease := f.take(short.RWMutex(name).RLock)
		short.link.Blackhole()
		f.staysHeld(long, f.recovery())
		f.awaitEnd(lease.Context(), distlock.ErrLost, prompt)
		f.expectRefused(f.open(), name)
		f.unlock(long)
		f.awaitFree(f.open())
	}},
}}

var permits = property{"Permits", []check{
	{"ThatManyHoldAndNoMore", hasPermits, func(f *fixture) {
		a, b := f.open(), f.open()
		leases := []*distlock.Lease{f.take(a.Semaphore(name, 3).TryLock), f.take(a.Semaphore(name, 3).TryLock), f.take(b.Semaphore(name, 3).TryLock)}
		f.expectRefused(b, name)
		// Whichever holder leaves, the waiter is woken.
		for _, leaving := range []int{1, 0, 2} {
			f.expectBusy("a fourth permit", a.Semaphore(name, 3).TryLock)
			// This also leaves b a connection to wait on, so the limit below covers only the wake-up.
			f.expectBusy("a fourth permit", b.Semaphore(name, 3).TryLock)
			f.awaitClaims(3)
			waiter := f.startOn(f.Context(), b.Semaphore(name, 3).Lock)
			f.expectWaiting("the fourth", waiter)
			f.unlock(leases[leaving])
			leases[leaving] = f.awaitGrant(waiter, prompt)
			if leases[leaving].Token() != 0 {
				f.Fatalf("a permit has the token %d", leases[leaving].Token())
			}
		}
		for _, lease := range leases {
			f.unlock(lease)
		}
		f.awaitNothingStored()
	}},
	{"UnderContention", hasPermits, func(f *fixture) {
		f.contend(3, 20*time.Millisecond, func(c client) distlock.Mutex { return c.Semaphore(name, 3) })
	}},
	{"WaitersGoInOrderAndTogether", allOf(hasPermits, fair), func(f *fixture) {
		a := f.open()
		leases := []*distlock.Lease{f.take(a.Semaphore(name, 2).Lock), f.take(a.Semaphore(name, 2).Lock)}
		var waiters []<-chan outcome
		for i := range 3 {
			waiters = append(waiters, f.startOn(f.Context(), f.open().Semaphore(name, 2).Lock))
			f.awaitClaims(3 + i)
			f.expectWaiting("a waiter", waiters[i])
		}
		f.unlock(leases[1])
		f.unlock(leases[0])
		f.awaitGrant(waiters[0], prompt)
		second := f.awaitGrant(waiters[1], prompt)
		f.expectWaiting("the third waiter", waiters[2])
		f.unlock(second)
		f.awaitGrant(waiters[2], prompt)
	}},
	{"EachCallerIsJudgedByItsOwnNumber", hasPermits, func(f *fixture) {
		a, b := f.open(), f.open()
		first, second := f.take(a.Semaphore(name, 2).Lock), f.take(b.Semaphore(name, 3).TryLock)
		f.expectBusy("a third permit of 2", b.Semaphore(name, 2).TryLock)
		f.expectBusy("a reader", b.RWMutex(name).TryRLock)
		third := f.take(a.Semaphore(name, 3).TryLock)
		f.expectBusy("a fourth permit of 3", b.Semaphore(name, 3).TryLock)
		f.unlock(first)
		f.expectBusy("a third permit of 2", b.Semaphore(name, 2).TryLock)
		f.unlock(second)
		f.unlock(f.take(b.Semaphore(name, 2).TryLock))
		f.unlock(third)
	}},
	{"GreaterNumberDoesNotOvertake", allOf(hasPermits, fair), func(f *fixture) {
		a := f.open()
		first, second := f.take(a.Semaphore(name, 5).Lock), f.take(a.Semaphore(name, 5).Lock)
		lower := f.startOn(f.Context(), f.open().Semaphore(name, 2).Lock)
		f.awaitClaims(3)
		f.expectBusy("a permit behind a waiter", f.open().Semaphore(name, 5).TryLock)
		greater := f.startOn(f.Context(), f.open().Semaphore(name, 5).Lock)
		f.awaitClaims(4)
		f.expectWaiting("a third permit of 2", lower)
		f.expectWaiting("a permit behind a waiter", greater)
		f.unlock(first)
		f.awaitGrant(lower, prompt)
		f.awaitGrant(greater, prompt)
		f.unlock(second)
	}},
	{"RefusedCallerLeavesNothingInTheWay", allOf(hasPermits, network), func(f *fixture) {
		a, distant := f.open(), f.open()
		f.take(a.Semaphore(name, 3).Lock)
		f.cycle(distant, "warm")
		distant.link.Delay(20 * time.Millisecond)
		for _, try := range []lockFunc{distant.Semaphore(name, 1).TryLock, distant.RWMutex(name).TryRLock} {
			if _, err := try(f.Context()); err == nil || errors.Is(err, distlock.ErrUnavailable) {
				f.failWith(err, fmt.Sprintf("got %v, want a refusal", err))
			}
			f.unlock(f.take(a.Semaphore(name, 3).TryLock))
		}
	}},
	{"CutOffHoldersComeBack", allOf(hasPermits, partitions), func(f *fixture) {
		gone := f.openShortTTL()
		f.take(gone.Semaphore(name, 3).Lock)
		live := f.take(f.open().Semaphore(name, 3).Lock)
		f.take(gone.Semaphore(name, 3).Lock)
		first := f.startOn(f.Context(), f.open().Semaphore(name, 3).Lock)
		second := f.startOn(f.Context(), f.open().Semaphore(name, 3).Lock)
		f.awaitClaims(5)
		gone.link.Blackhole()
		f.awaitGrant(first, f.recovery())
		f.awaitGrant(second, prompt)
		f.expectBusy("a fourth permit", f.open().Semaphore(name, 3).TryLock)
		f.unlock(live)
	}},
}}
