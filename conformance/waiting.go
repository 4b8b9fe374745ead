package conformance

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/distlock/distlock"
)

var fairAndQuiet = property{"FairAndQuiet", []check{
	{"LockersAreServedInOrder", fair, func(f *fixture) {
		a, barger := f.open(), f.open()
		lease := f.lock(a, name)
		var (
			mu    sync.Mutex
			order []int
		)
		served := make(chan error, 8)
		enter := func(place int) func(context.Context) error {
			return func(context.Context) error {
				mu.Lock()
				defer mu.Unlock()
				order = append(order, place)
				return nil
			}
		}
		const waiters = 4
		for place := range waiters {
			c := f.open()
			go func() { served <- c.Do(f.Context(), name, enter(place)) }()
			f.awaitClaims(place + 2)
			if place == 0 {
				c.link.Delay(200 * time.Millisecond) // the first waiter hears of the release last
			}
		}
		go func() {
			err := distlock.ErrLocked
			for ; errors.Is(err, distlock.ErrLocked); time.Sleep(time.Millisecond) {
				err = barger.TryDo(f.Context(), name, enter(waiters))
			}
			served <- err
		}()
		f.unlock(lease)
		f.must(a.Do(f.within(timeout), name, enter(waiters)))
		for range waiters + 1 {
			f.must(receive(f, "every Locker is served", served, timeout))
		}
		if !slices.IsSorted(order) {
			f.Fatalf("served in the order %v", order)
		}
	}},
	{"WaitersAreWokenAndSendOnlyHeartbeats", func(g distlock.Guarantees) bool { return g.Quiet }, func(f *fixture) {
		a, b := f.open(), f.open()
		lease := f.lock(a, name)
		waiter := f.enqueue(b, 2)
		f.staysHeld(lease, 2*settle) // the waiter may still be setting up its watch
		if f.guarantees.Inspection {
			// The waiter may also still be writing its owner metadata.
			f.awaitQueue(a, func(queue distlock.Line) bool { return len(queue.Waiters) == 1 && queue.Waiters[0].PID != 0 })
		}
		before := b.link.Requests()
		for range 100 {
			f.start(f.Context(), b)
		}
		f.staysHeld(lease, 2*time.Second)
		if sent := b.link.Requests() - before; sent > 4 {
			f.Fatalf("waiters sent %d requests in 2 s, with a TTL of %v", sent, longTTL)
		}
		f.unlock(lease)
		f.awaitGrant(waiter, prompt)
	}},
	{"ReleaseAtEachStepOfQueueing", network, func(f *fixture) {
		a := f.open()
		for step := range 4 {
			b := f.open()
			lease := f.lock(a, name)
			b.link.Delay(40 * time.Millisecond)
			before := b.link.Requests()
			waiter := f.start(f.Context(), b)
			for limit := time.Now().Add(time.Second); b.link.Requests() <= before+step && time.Now().Before(limit); {
				f.staysHeld(lease, 2*time.Millisecond)
			}
			f.unlock(lease)
			b.link.Heal()
			f.unlock(f.awaitGrant(waiter, prompt))
		}
	}},
	{"ReleaseWhileTheWaiterIsDisconnected", network, func(f *fixture) {
		a, b := f.open(), f.open()
		lease := f.lock(a, name)
		waiter := f.enqueue(b, 2)
		f.staysHeld(lease, settle)
		b.link.Cut()
		f.unlock(lease)
		b.link.Heal()
		f.awaitGrant(waiter, prompt)
	}},
	{"WaiterBehindOneThatLeaves", fair, func(f *fixture) {
		a, b, c := f.open(), f.open(), f.open()
		lease := f.lock(a, name)
		f.enqueue(b, 2)
		waiter := f.enqueue(c, 3)
		f.must(b.Close())
		f.awaitClaims(2)
		f.expectWaiting("the waiter", waiter)
		f.unlock(lease)
		f.awaitGrant(waiter, prompt)
	}},
}}

var promptAndHonest = property{"PromptAndHonest", []check{
	{"BusyAndTimedOutDiffer", always, func(f *fixture) {
		f.lock(f.open(), name)
		b := f.open()
		f.expectRefused(b, name)
		f.expect("WithWait", f.waitInVain(b), distlock.ErrLocked, distlock.ErrUnavailable, context.DeadlineExceeded)
		err := answered(func(limit time.Duration) error { _, err := b.Mutex(name).Lock(f.within(limit)); return err })
		f.expect("a deadline", err, context.DeadlineExceeded, distlock.ErrUnavailable, distlock.ErrLocked)
	}},
	{"Blackhole", network, func(f *fixture) { f.checkOutage(func(a client) { a.link.Blackhole() }) }},
	{"Cut", network, func(f *fixture) { f.checkOutage(func(a client) { a.link.Cut() }) }},
	{"WaiterThatLostItsPlace", partitions, func(f *fixture) {
		a, b, c := f.open(), f.openShortTTL(), f.open()
		first := f.lock(a, name)
		stale := f.enqueue(b, 2)
		next := f.enqueue(c, 3)
		b.link.Blackhole()
		f.unlock(first)
		second := f.awaitGrant(next, timeout)
		b.link.Heal()
		f.awaitClaims(2)
		if len(stale) > 0 {
			f.Fatalf("the waiter accepted an expired grant: %+v", <-stale)
		}
		f.unlock(second)
		f.expectRising(second.Token(), f.awaitGrant(stale, timeout).Token())
	}},
}}

func (f *fixture) checkOutage(begin func(client)) {
	a := f.open()
	lease := f.lock(a, "held")
	begin(a)

	const brief = 200 * time.Millisecond
	returns := func(what string, limit time.Duration, call func() error) error {
		f.Helper()
		result := make(chan error, 1)
		go func() { result <- call() }()
		return receive(f, what+" returns", result, limit)
	}
	take := func(ctx context.Context, limit time.Duration, lock lockFunc) error {
		f.Helper()
		return returns("the attempt", limit, func() error { _, err := lock(ctx); return err })
	}

	if err := returns("Unlock", deadlineSlack, func() error { return lease.Unlock(f.within(brief)) }); err == nil && f.guarantees.SurvivesReconnect {
		f.Fatal("Unlock reported a release that the store never confirmed")
	}
	err := take(f.within(brief), deadlineSlack, a.Mutex("a").Lock)
	f.expect("Lock", err, context.DeadlineExceeded, distlock.ErrLocked)
	f.expect("Lock", err, distlock.ErrUnavailable)

	cancelled, cancel := context.WithCancel(f.Context())
	defer time.AfterFunc(brief, cancel).Stop()
	f.expect("a cancelled Lock", take(cancelled, deadlineSlack, a.Mutex("b").Lock), context.Canceled, distlock.ErrLocked)

	err = take(f.Context(), deadlineSlack, a.Mutex("c", distlock.WithWait(brief)).Lock)
	f.expect("WithWait", err, distlock.ErrUnavailable, distlock.ErrLocked, context.DeadlineExceeded)

	waiter := f.start(f.Context(), a)
	err = take(f.Context(), 5*time.Second+prompt, a.Mutex(name).TryLock)
	f.expect("TryLock", err, distlock.ErrUnavailable, distlock.ErrLocked, context.DeadlineExceeded)

	a.link.Heal()
	f.unlock(f.awaitGrant(waiter, timeout))
	for _, used := range []string{"held", "a", "b", "c"} {
		f.cycle(a, used)
	}
}
