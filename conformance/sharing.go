package conformance

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock"
)

func reading(g distlock.Guarantees) bool    { return g.Readers }
func permitting(g distlock.Guarantees) bool { return g.Permits }

func allOf(needs ...func(distlock.Guarantees) bool) func(distlock.Guarantees) bool {
	return func(g distlock.Guarantees) bool {
		for _, need := range needs {
			if !need(g) {
				return false
			}
		}
		return true
	}
}

func (s *scene) take(lock lockFunc) *distlock.Lease {
	s.Helper()
	lease, err := lock(s.within(patience))
	s.must(err)
	return lease
}

func (s *scene) busy(what string, try lockFunc) {
	s.Helper()
	_, err := try(s.Context())
	s.expect(what, err, distlock.ErrLocked, distlock.ErrUnavailable)
}

func (s *scene) stillWaits(what string, waiter <-chan outcome) {
	s.Helper()
	select {
	case got := <-waiter:
		s.Fatalf("%s stopped waiting: %+v", what, got)
	case <-time.After(prompt / 4):
	}
}

// awaitBusy waits until a waiter holds back later readers.
func (s *scene) awaitBusy(try lockFunc) {
	s.Helper()
	s.eventually("a later reader is held back", 5*prompt, func() bool {
		err := under(s.Context(), try, func(context.Context) error { return nil })
		if !errors.Is(err, distlock.ErrLocked) {
			s.must(err)
		}
		return err != nil
	})
}

var readers = property{"Readers", []check{
	{"ShareAndKeepAWriterOut", reading, func(s *scene) {
		a, b, writer := s.openPatient(), s.openPatient(), s.openPatient()
		before := s.cycle(writer, name)
		var leases []*distlock.Lease
		for _, c := range []client{a, a, b, a, b} {
			leases = append(leases, s.take(c.RWMutex(name).TryRLock))
		}
		for _, lease := range leases {
			if lease.Token() != 0 {
				s.Fatalf("a reader has the token %d", lease.Token())
			}
			s.refused(writer, name)
			s.busy("a writer among its own readers", a.RWMutex(name).TryLock)
			s.unlock(lease)
			s.unlock(lease)
		}
		lease := s.take(writer.RWMutex(name).TryLock)
		s.rises(before, lease.Token())
		s.refused(a, name)
		s.busy("a reader beside a writer", a.RWMutex(name).TryRLock)
		s.busy("a reader beside its own writer", writer.RWMutex(name).TryRLock)
		s.unlock(lease)
		s.awaitNothingStored()
	}},
	{"WaitingWriterHoldsBackLaterReaders", reading, func(s *scene) {
		a, b, writer := s.openPatient(), s.openPatient(), s.openPatient()
		first := s.take(a.RWMutex(name).RLock)
		writing := s.queue(writer, 2)
		s.awaitBusy(b.RWMutex(name).TryRLock)
		s.busy("a reader whose Locker reads already", a.RWMutex(name).TryRLock)
		var later []<-chan outcome
		for _, c := range []client{a, a, b, b, writer} {
			later = append(later, s.startOn(s.Context(), c.RWMutex(name).RLock))
		}
		s.stillWaits("the writer", writing)
		s.unlock(first)
		lease := s.granted(writing, prompt)
		s.stillWaits("a later reader", later[0])
		s.unlock(lease)
		for _, reader := range later {
			s.granted(reader, 2*prompt)
		}
	}},
	{"WriterThatLeavesLetsReadersIn", reading, func(s *scene) {
		a, b := s.openPatient(), s.openPatient()
		s.take(a.RWMutex(name).RLock)
		ctx, leave := context.WithCancel(s.Context())
		defer leave()
		s.start(ctx, s.openPatient())
		s.awaitBusy(b.RWMutex(name).TryRLock)
		reader := s.startOn(s.Context(), b.RWMutex(name).RLock)
		s.stillWaits("the later reader", reader)
		leave()
		s.granted(reader, prompt)
	}},
	{"AreServedInOrderWithWriters", allOf(reading, fair), func(s *scene) {
		a, both := s.openPatient(), s.openPatient()
		lease := s.lock(a, name)
		early := s.startOn(s.Context(), both.RWMutex(name).RLock)
		s.awaitClaims(2)
		writing := s.queue(s.openPatient(), 3)
		late := s.startOn(s.Context(), both.RWMutex(name).RLock)
		s.awaitClaims(4)
		for _, next := range []<-chan outcome{early, writing} {
			s.unlock(lease)
			lease = s.granted(next, prompt)
			s.stillWaits("the last reader", late)
		}
		s.unlock(lease)
		s.granted(late, prompt)
	}},
	{"StreamDoesNotStarveAWriter", reading, func(s *scene) {
		ctx, stop := context.WithCancel(s.Context())
		var (
			stream        sync.WaitGroup
			inside, reads atomic.Int32
		)
		defer stream.Wait()
		defer stop()
		a, b, writer := s.openPatient(), s.openPatient(), s.openPatient()
		for _, c := range []client{a, a, a, b, b, b} {
			stream.Go(func() {
				for err := error(nil); err == nil; reads.Add(1) {
					err = under(ctx, c.RWMutex(name).RLock, func(context.Context) error {
						defer inside.Add(-1)
						inside.Add(1)
						time.Sleep(40 * time.Millisecond) // work, which overlaps the other readers'
						return nil
					})
					if err != nil && ctx.Err() == nil {
						s.Error(err)
					}
				}
			})
		}
		for range 3 {
			before := reads.Load()
			s.eventually("the readers go on", patience, func() bool { return reads.Load() > before+6 && inside.Load() > 1 })
			lease := s.granted(s.start(s.Context(), writer), 3*prompt)
			if s.lasts(lease, 20*time.Millisecond); inside.Load() != 0 {
				s.Fatal("a reader is inside with the writer")
			}
			s.unlock(lease)
		}
	}},
	{"CrashedOneIsNotKeptAliveByTheRest", allOf(reading, processes), func(s *scene) {
		a, writer := s.open(), s.open()
		s.spawnHolderAs(asReader).kill()
		live := s.take(a.RWMutex(name).RLock)
		writing := s.start(s.Context(), writer)
		s.lasts(live, s.recovery())
		s.stillWaits("the writer", writing)
		s.unlock(live)
		s.granted(writing, prompt)
	}},
	{"ShortOneDoesNotCutALongOneShort", allOf(reading, partitions), func(s *scene) {
		long, short := s.take(s.openPatient().RWMutex(name).RLock), s.open()
		lease := s.take(short.RWMutex(name).RLock)
		short.link.Blackhole()
		s.lasts(long, s.recovery())
		s.ends(lease.Context(), distlock.ErrLost, prompt)
		s.refused(s.open(), name)
		s.unlock(long)
		s.comesFree(s.open())
	}},
}}

var permits = property{"Permits", []check{
	{"ThatManyHoldAndNoMore", permitting, func(s *scene) {
		a, b := s.openPatient(), s.openPatient()
		leases := []*distlock.Lease{s.take(a.Semaphore(name, 3).TryLock), s.take(a.Semaphore(name, 3).TryLock), s.take(b.Semaphore(name, 3).TryLock)}
		s.refused(b, name)
		// Whichever holder leaves, the waiter is woken.
		for _, leaving := range []int{1, 0, 2} {
			s.busy("a fourth permit", a.Semaphore(name, 3).TryLock)
			s.awaitClaims(3)
			waiter := s.startOn(s.Context(), b.Semaphore(name, 3).Lock)
			s.stillWaits("the fourth", waiter)
			s.unlock(leases[leaving])
			if leases[leaving] = s.granted(waiter, prompt); leases[leaving].Token() != 0 {
				s.Fatalf("a permit has the token %d", leases[leaving].Token())
			}
		}
		for _, lease := range leases {
			s.unlock(lease)
		}
		s.awaitNothingStored()
	}},
	{"UnderContention", permitting, func(s *scene) {
		a, b, c := s.openPatient(), s.openPatient(), s.openPatient()
		var inside atomic.Int32
		together([]client{a, a, a, b, b, b, c, c, c}, func(c client) {
			for range 6 {
				err := under(s.within(2*patience), c.Semaphore(name, 3).Lock, func(context.Context) error {
					defer inside.Add(-1)
					if inside.Add(1) > 3 {
						return errors.New("more holders than permits")
					}
					time.Sleep(20 * time.Millisecond) // work, which leaves room for an intruder
					return nil
				})
				if err != nil {
					s.Error(err)
				}
			}
		})
	}},
	{"WaitersGoInOrderAndTogether", allOf(permitting, fair), func(s *scene) {
		a := s.openPatient()
		leases := []*distlock.Lease{s.take(a.Semaphore(name, 2).Lock), s.take(a.Semaphore(name, 2).Lock)}
		var waiters []<-chan outcome
		for i := range 3 {
			waiters = append(waiters, s.startOn(s.Context(), s.openPatient().Semaphore(name, 2).Lock))
			s.awaitClaims(3 + i)
			s.stillWaits("a waiter", waiters[i])
		}
		s.unlock(leases[1])
		s.unlock(leases[0])
		s.granted(waiters[0], prompt)
		second := s.granted(waiters[1], prompt)
		s.stillWaits("the third waiter", waiters[2])
		s.unlock(second)
		s.granted(waiters[2], prompt)
	}},
	{"CallersThatDisagreeGetAnError", permitting, func(s *scene) {
		a, b := s.openPatient(), s.openPatient()
		lease := s.take(a.Semaphore(name, 2).Lock)
		for _, lock := range []lockFunc{b.Semaphore(name, 5).Lock, b.Semaphore(name, 1).TryLock, a.Semaphore(name, 3).Lock} {
			_, err := lock(s.within(patience))
			if err == nil || !strings.Contains(err.Error(), "2 permits") || errors.Is(err, distlock.ErrLocked) || errors.Is(err, distlock.ErrUnavailable) {
				s.Fatalf("got %v, want an error that names the 2 permits", err)
			}
			s.awaitClaims(1)
		}
		s.busy("a reader", b.RWMutex(name).TryRLock)
		s.unlock(lease)
		s.awaitClaims(0)
		s.take(b.Semaphore(name, 5).TryLock)
	}},
	{"CutOffHoldersComeBack", allOf(permitting, partitions), func(s *scene) {
		gone := s.open()
		s.take(gone.Semaphore(name, 3).Lock)
		live := s.take(s.open().Semaphore(name, 3).Lock)
		s.take(gone.Semaphore(name, 3).Lock)
		first := s.startOn(s.Context(), s.openPatient().Semaphore(name, 3).Lock)
		second := s.startOn(s.Context(), s.openPatient().Semaphore(name, 3).Lock)
		s.awaitClaims(5)
		gone.link.Blackhole()
		s.granted(first, s.recovery())
		s.granted(second, prompt)
		s.busy("a fourth permit", s.open().Semaphore(name, 3).TryLock)
		s.unlock(live)
	}},
}}
