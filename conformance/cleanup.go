package conformance

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"runtime/pprof"
	"strings"
	"time"

	"github.com/distlock/distlock"
)

var nothingLeftBehind = property{"NothingLeftBehind", []check{
	{"CancelledWait", always, func(s *scene) {
		a, b := s.openPatient(), s.openPatient()
		lease := s.lock(a, name)
		ctx, cancel := context.WithCancel(s.Context())
		waiter := s.start(ctx, b)
		s.awaitClaims(2)
		cancel()
		s.expect("Lock", receive(s, "Lock returns", waiter, prompt).err, context.Canceled)
		s.awaitClaims(1)
		s.unlock(lease)
		s.comesFree(s.open())
	}},
	{"CancelledWhileTheGrantIsOnItsWay", network, func(s *scene) {
		a := s.openPatient()
		s.cycle(a, name)
		a.link.Delay(150 * time.Millisecond)
		_, err := a.Mutex(name).Lock(s.within(200 * time.Millisecond))
		s.expect("Lock", err, context.DeadlineExceeded)
		a.link.Heal()
		s.comesFree(s.open())
	}},
	{"AcquireThatIsNeverAnswered", network, func(s *scene) {
		a := s.openPatient()
		s.cycle(a, name)
		s.keepBusy(a)
		a.link.DropReplies()
		_, err := a.Mutex(name).Lock(s.within(300 * time.Millisecond))
		s.expect("Lock", err, distlock.ErrUnavailable)
		a.link.Heal()
		s.comesFree(s.open())
	}},
	{"EachReplyLostInTurn", network, func(s *scene) {
		a, b := s.openPatient(), s.open()
		for passed := range 5 {
			s.cycle(a, name)
			a.link.LoseReply(passed)
			lease := s.granted(s.start(s.Context(), a), 5*prompt)
			if s.guarantees.SurvivesReconnect {
				s.awaitClaims(1)
				s.unlock(lease)
			} else if err := lease.Unlock(s.Context()); !errors.Is(err, distlock.ErrLost) {
				s.must(err)
			}
			a.link.Heal()
			s.comesFree(b)
		}
	}},
	{"AcquireThatArrivesAfterItsRelease", network, func(s *scene) {
		a, b := s.openPatient(), s.open()
		s.cycle(a, name)
		s.keepBusy(a)
		s.eventually("the link is idle", patience, func() bool { return a.link.Pending() == 0 })
		a.link.HoldRequests()
		ctx, cancel := context.WithCancel(s.Context())
		defer cancel()
		waiter := s.start(ctx, a)
		s.eventually("the request is on its way", patience, func() bool { return a.link.Pending() > 0 })
		s.lasts(s.lock(b, "meanwhile"), 100*time.Millisecond) // the rest of it follows
		deliver := a.link.Strand()
		s.unlock(s.granted(waiter, 5*prompt))
		deliver()
		s.lasts(s.lock(b, "afterwards"), 300*time.Millisecond) // the store carries it out
		if !s.guarantees.SurvivesReconnect {
			a.link.Cut() // such a hold is the old connection's, and ends with it
		}
		s.comesFree(b)
	}},
	{"UnlockWithAnEndedContext", always, func(s *scene) {
		lease := s.lock(s.openPatient(), name)
		ctx, cancel := context.WithCancel(s.Context())
		cancel()
		if err := lease.Unlock(ctx); err != nil {
			s.expect("Unlock", err, context.Canceled, distlock.ErrLost)
		}
		s.comesFree(s.open())
		s.unlock(lease)
	}},
	{"UnlockWithTheLeasesContext", always, func(s *scene) {
		a, b := s.openPatient(), s.open()
		lease := s.lock(a, name)
		a.link.Delay(50 * time.Millisecond)
		s.must(lease.Unlock(lease.Context()))
		_, err := b.Mutex(name).TryLock(s.Context())
		s.must(err)
	}},
	{"ReleaseThatIsSwallowed", network, func(s *scene) {
		a := s.openPatient()
		s.keepBusy(a)
		lease := s.lock(a, name)
		a.link.Blackhole()
		s.expect("Unlock", lease.Unlock(s.within(100*time.Millisecond)), context.DeadlineExceeded)
		a.link.Cut()
		a.link.Heal()
		s.comesFree(s.open())
		s.cycle(a, name)
	}},
	{"NamesNoLongerUsed", always, func(s *scene) {
		a := s.open()
		for i := range 100 {
			s.cycle(a, fmt.Sprint("single-use-", i))
		}
		lease := s.lock(a, name)
		if stored, err := s.Stored(s.Context(), s.prefix); err != nil || stored == 0 {
			s.Fatalf("the harness does not see a held lock: %d, %v", stored, err)
		}
		s.unlock(lease)
		s.awaitNothingStored()
	}},
}}

// keepBusy keeps c's session alive, so that an orphan on it would never expire.
func (s *scene) keepBusy(c client) { s.lock(c, "busy") }

func (s *scene) awaitNothingStored() {
	s.Helper()
	s.eventually("the store keeps nothing for the prefix", s.TTL+s.recovery(), func() bool {
		stored, err := s.Stored(s.Context(), s.prefix)
		s.must(err)
		return stored == 0
	})
}

var cleanEnd = property{"CleanEnd", []check{
	{"CloseTellsHoldersAndWaitersThenReleases", always, func(s *scene) {
		a, b := s.openPatient(), s.openPatient()
		lease := s.lock(a, "held")
		other := s.lock(b, name)
		waiter := s.queue(a, 2)
		s.must(a.Close())
		s.ends(lease.Context(), distlock.ErrClosed, prompt)
		s.expect("the waiter", receive(s, "Lock returns", waiter, prompt).err, distlock.ErrClosed)
		_, err := b.Mutex("held").TryLock(s.Context())
		s.must(err)
		s.awaitClaims(1)
		s.unlock(other)
		_, err = a.Mutex(name).Lock(s.Context())
		s.expect("Lock after Close", err, distlock.ErrClosed)
		s.must(a.Close())
	}},
	{"CloseLetsFunctionsReturn", always, func(s *scene) {
		a, b := s.openPatient(), s.open()
		closed := make(chan error, 1)
		s.must(a.Do(s.Context(), name, func(ctx context.Context) error {
			go func() { closed <- a.Close() }()
			s.ends(ctx, distlock.ErrClosed, prompt)
			_, err := b.Mutex(name, distlock.WithWait(prompt)).Lock(s.Context())
			s.expect("Lock while the function winds up", err, distlock.ErrLocked)
			return nil
		}))
		s.must(receive(s, "Close returns", closed, 5*time.Second))
		s.comesFree(b)
	}},
	{"DoReleasesAfterAnErrorOrAPanic", always, func(s *scene) {
		a, b := s.openPatient(), s.open()
		failure := errors.New("out of stock")
		s.expect("Do", a.Do(s.Context(), name, func(context.Context) error { return failure }), failure, distlock.ErrLost)
		s.comesFree(b)
		defer func() {
			if recover() == nil {
				s.Fatal("Do swallowed a panic")
			}
			s.comesFree(b)
		}()
		_ = a.Do(s.Context(), name, func(context.Context) error { panic(failure) })
	}},
	{"SlowReleaseDoesNotFailTheWork", network, func(s *scene) {
		a := s.open()
		s.must(a.Do(s.Context(), name, func(context.Context) error { a.link.Blackhole(); return nil }))
	}},
	{"NoGoroutineIsLeft", always, func(s *scene) { s.closeWithoutLeak(func(client) {}) }},
	{"NoGoroutineIsLeftInAnOutage", network, func(s *scene) { s.closeWithoutLeak(func(a client) { a.link.Blackhole() }) }},
}}

// closeWithoutLeak tells this Locker's goroutines from others by a profiler label, which they inherit.
func (s *scene) closeWithoutLeak(disturb func(client)) {
	s.lock(s.open(), name)
	pprof.Do(s.Context(), pprof.Labels("locker", s.prefix), func(context.Context) {
		a := s.open()
		lease := s.lock(a, "held")
		waiter := s.queue(a, 2)
		s.lasts(lease, s.TTL/2)
		disturb(a)
		closed := make(chan error, 1)
		go func() { closed <- a.Close() }()
		s.must(receive(s, "Close returns", closed, 5*time.Second))
		receive(s, "Lock returns", waiter, prompt)
	})
	var left string
	defer func() {
		if left != "" {
			s.Log(left)
		}
	}()
	s.eventually("the Locker's goroutines are gone", prompt, func() bool {
		var profile bytes.Buffer
		s.must(pprof.Lookup("goroutine").WriteTo(&profile, 1))
		left = ""
		for stack := range strings.SplitSeq(profile.String(), "\n\n") {
			if strings.Contains(stack, s.prefix) {
				left += stack + "\n"
			}
		}
		return left == ""
	})
}
