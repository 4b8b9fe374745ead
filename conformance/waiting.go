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
	{"LockersAreServedInOrder", fair, func(s *scene) {
		a, barger := s.openPatient(), s.openPatient()
		lease := s.lock(a, name)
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
			c := s.openPatient()
			go func() { served <- c.Do(s.Context(), name, enter(place)) }()
			s.awaitClaims(place + 2)
			if place == 0 {
				c.link.Delay(200 * time.Millisecond) // the first is the last to hear
			}
		}
		go func() {
			err := distlock.ErrLocked
			for errors.Is(err, distlock.ErrLocked) {
				err = barger.TryDo(s.Context(), name, enter(waiters))
			}
			served <- err
		}()
		s.unlock(lease)
		s.must(a.Do(s.within(patience), name, enter(waiters)))
		for range waiters + 1 {
			s.must(receive(s, "every Locker is served", served, patience))
		}
		if !slices.IsSorted(order) {
			s.Fatalf("served in the order %v", order)
		}
	}},
	{"BusyLockerLetsOthersIn", fair, func(s *scene) {
		a, b := s.openPatient(), s.openPatient()
		lease := s.lock(a, name)
		ctx, stop := context.WithCancel(s.Context())
		var busy sync.WaitGroup
		defer busy.Wait()
		defer stop()
		for range 8 {
			busy.Go(func() {
				for a.Do(ctx, name, func(context.Context) error { return nil }) == nil {
				}
			})
		}
		ahead := 1
		if s.cast.adapter == asReader || s.cast.adapter == asPermit {
			ahead++ // a shared hold is not passed on, so the Locker's waiters have a claim of their own
			s.awaitClaims(ahead)
		}
		waiter := s.queue(b, ahead+1)
		s.unlock(lease)
		s.granted(waiter, prompt)
	}},
	{"WaitersAreWokenAndSendOnlyHeartbeats", func(g distlock.Guarantees) bool { return g.Quiet }, func(s *scene) {
		a, b := s.openPatient(), s.openPatient()
		lease := s.lock(a, name)
		waiter := s.queue(b, 2)
		s.lasts(lease, prompt/2)     // it may still be setting up its watch
		if s.guarantees.Inspection { // or telling the store who it is
			s.line(a, func(line distlock.Line) bool { return len(line.Waiters) == 1 && line.Waiters[0].PID != 0 })
		}
		before := b.link.Requests()
		for range 100 {
			s.start(s.Context(), b)
		}
		s.lasts(lease, 2*time.Second)
		if sent := b.link.Requests() - before; sent > 4 {
			s.Fatalf("waiters sent %d requests in 2 s, with a TTL of %v", sent, longTTL)
		}
		s.unlock(lease)
		s.granted(waiter, prompt)
	}},
	{"ReleaseAtEachStepOfQueueing", network, func(s *scene) {
		a := s.openPatient()
		for step := range 4 {
			b := s.openPatient()
			lease := s.lock(a, name)
			b.link.Delay(40 * time.Millisecond)
			before := b.link.Requests()
			waiter := s.start(s.Context(), b)
			for limit := time.Now().Add(prompt); b.link.Requests() <= before+step && time.Now().Before(limit); {
				s.lasts(lease, 2*time.Millisecond)
			}
			s.unlock(lease)
			b.link.Heal()
			s.unlock(s.granted(waiter, 2*prompt))
		}
	}},
	{"ReleaseWhileTheWaiterIsDisconnected", network, func(s *scene) {
		a, b := s.openPatient(), s.openPatient()
		lease := s.lock(a, name)
		waiter := s.queue(b, 2)
		s.lasts(lease, prompt/4)
		b.link.Cut()
		s.unlock(lease)
		b.link.Heal()
		s.granted(waiter, 4*prompt)
	}},
	{"WaiterBehindOneThatLeaves", fair, func(s *scene) {
		a, b, c := s.openPatient(), s.openPatient(), s.openPatient()
		lease := s.lock(a, name)
		s.queue(b, 2)
		waiter := s.queue(c, 3)
		s.must(b.Close())
		s.awaitClaims(2)
		s.lasts(lease, prompt/4)
		if len(waiter) > 0 {
			s.Fatalf("the waiter stopped waiting: %+v", <-waiter)
		}
		s.unlock(lease)
		s.granted(waiter, prompt)
	}},
}}

var promptAndHonest = property{"PromptAndHonest", []check{
	{"BusyTimedOutAndCancelledDiffer", always, func(s *scene) {
		s.lock(s.open(), name)
		b := s.open()
		s.refused(b, name)
		_, err := b.Mutex(name, distlock.WithWait(prompt)).Lock(s.Context())
		s.expect("WithWait", err, distlock.ErrLocked, distlock.ErrUnavailable, context.DeadlineExceeded)
		_, err = b.Mutex(name).Lock(s.within(prompt))
		s.expect("a deadline", err, context.DeadlineExceeded, distlock.ErrUnavailable, distlock.ErrLocked)
		ctx, cancel := context.WithCancel(s.Context())
		cancel()
		_, err = b.Mutex("free").Lock(ctx)
		s.expect("a cancellation", err, context.Canceled, distlock.ErrUnavailable, distlock.ErrLocked)
	}},
	{"Blackhole", network, func(s *scene) { s.outage(func(a client) { a.link.Blackhole() }) }},
	{"Cut", network, func(s *scene) { s.outage(func(a client) { a.link.Cut() }) }},
	{"WaiterThatLostItsPlace", partitions, func(s *scene) {
		a, b, c := s.open(), s.open(), s.open()
		first := s.lock(a, name)
		stale := s.queue(b, 2)
		next := s.queue(c, 3)
		b.link.Blackhole()
		s.unlock(first)
		second := s.granted(next, s.TTL+s.recovery())
		b.link.Heal()
		s.awaitClaims(2)
		if len(stale) > 0 {
			s.Fatalf("a grant that had expired was believed: %+v", <-stale)
		}
		s.unlock(second)
		s.rises(second.Token(), s.granted(stale, patience).Token())
	}},
}}

func (s *scene) outage(begin func(client)) {
	a := s.open()
	lease := s.lock(a, "held")
	begin(a)

	const brief = 200 * time.Millisecond
	returns := func(what string, limit time.Duration, call func() error) error {
		s.Helper()
		result := make(chan error, 1)
		go func() { result <- call() }()
		return receive(s, what+" returns", result, limit)
	}
	take := func(ctx context.Context, limit time.Duration, lock lockFunc) error {
		s.Helper()
		return returns("the attempt", limit, func() error { _, err := lock(ctx); return err })
	}

	if err := returns("Unlock", brief+prompt/2, func() error { return lease.Unlock(s.within(brief)) }); err == nil && s.guarantees.SurvivesReconnect {
		s.Fatal("Unlock reported a release that the store never confirmed")
	}
	err := take(s.within(brief), brief+prompt/2, a.Mutex("a").Lock)
	s.expect("Lock", err, context.DeadlineExceeded, distlock.ErrLocked)
	s.expect("Lock", err, distlock.ErrUnavailable)

	cancelled, cancel := context.WithCancel(s.Context())
	defer time.AfterFunc(brief, cancel).Stop()
	s.expect("a cancelled Lock", take(cancelled, brief+prompt/2, a.Mutex("b").Lock), context.Canceled, distlock.ErrLocked)

	err = take(s.Context(), brief+prompt/2, a.Mutex("c", distlock.WithWait(brief)).Lock)
	s.expect("WithWait", err, distlock.ErrUnavailable, distlock.ErrLocked, context.DeadlineExceeded)

	waiter := s.start(s.Context(), a)
	err = take(s.Context(), 5*time.Second+prompt, a.Mutex(name).TryLock)
	s.expect("TryLock", err, distlock.ErrUnavailable, distlock.ErrLocked, context.DeadlineExceeded)

	a.link.Heal()
	s.unlock(s.granted(waiter, patience))
	for _, used := range []string{"held", "a", "b", "c"} {
		s.cycle(a, used)
	}
}
