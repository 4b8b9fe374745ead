package conformance

import (
	"context"
	"errors"
	"time"

	"github.com/distlock/distlock"
)

var deadlockFreedom = property{"DeadlockFreedom", []check{
	{"KilledHolder", processes, func(s *scene) { s.outliveHolder((*child).kill) }},
	{"FrozenHolder", freezing, func(s *scene) { s.outliveHolder((*child).freeze) }},
	{"CutOffHolder", partitions, func(s *scene) {
		a, b := s.open(), s.open()
		s.lock(a, name)
		waiter := s.queue(b, 2)
		a.link.Blackhole()
		s.granted(waiter, s.recovery())
	}},
	{"KilledWaiters", processes, func(s *scene) { s.outliveWaiters((*child).kill) }},
	{"FrozenWaiters", freezing, func(s *scene) { s.outliveWaiters((*child).freeze) }},
	{"HolderPastItsLimit", always, func(s *scene) {
		a, b := s.open(), s.open()
		lease, err := a.Mutex(name, distlock.WithMaxHold(s.TTL/4)).Lock(s.within(patience))
		s.must(err)
		s.ends(lease.Context(), distlock.ErrLost, s.TTL/4+prompt)
		s.refused(b, name)
		s.granted(s.start(s.Context(), b), s.recovery())
	}},
}}

func (s *scene) outliveHolder(stop func(*child)) {
	b := s.open()
	holder, token := s.spawnHolder()
	s.refused(b, name)
	waiter := s.queue(b, 2)
	stop(holder)
	s.rises(token, s.granted(waiter, s.recovery()).Token())
}

func (s *scene) outliveWaiters(stop func(*child)) {
	const dead = 8
	a, b := s.open(), s.open()
	lease := s.lock(a, name)
	waiters := s.spawn(part{Waiters: dead})
	waiters.proceed()
	s.awaitClaims(1 + dead)
	stop(waiters)
	waiter := s.start(s.Context(), b)
	s.unlock(lease)
	s.granted(waiter, s.recovery())
}

var ownerOnlyRelease = property{"OwnerOnlyRelease", []check{
	{"RepeatedUnlock", always, func(s *scene) {
		a, b := s.open(), s.open()
		for _, successor := range []client{a, b} {
			first := s.lock(a, name)
			s.unlock(first)
			s.ends(first.Context(), distlock.ErrUnlocked, prompt)
			second := s.lock(successor, name)
			s.unlock(first)
			s.refused(s.open(), name)
			s.unlock(second)
		}
	}},
	{"UnlockAfterTheStoreDroppedIt", always, func(s *scene) {
		a, b, c := s.openPatient(), s.open(), s.open()
		stale := s.lock(a, name)
		s.must(s.Drop(s.Context(), s.prefix, name))
		successor := s.lock(b, name)
		s.expect("a stale Unlock", stale.Unlock(s.Context()), distlock.ErrLost)
		s.must(a.Close())
		s.refused(c, name)
		s.unlock(successor)
	}},
	{"WithdrawnWaiter", always, func(s *scene) {
		a, b := s.open(), s.open()
		lease := s.lock(a, name)
		_, err := b.Mutex(name, distlock.WithWait(prompt)).Lock(s.Context())
		s.expect("Lock", err, distlock.ErrLocked)
		s.must(b.Close())
		s.refused(s.open(), name)
		s.unlock(lease)
	}},
	{"ReleaseThatArrivesLate", partitions, func(s *scene) {
		a, b, c := s.open(), s.open(), s.open()
		lease := s.lock(a, name)
		a.link.Blackhole()
		s.expect("Unlock", lease.Unlock(s.within(50*time.Millisecond)), context.DeadlineExceeded)
		successor := s.granted(s.start(s.Context(), b), s.recovery())
		a.link.Heal()
		s.cycle(a, "reconnected")
		s.must(a.Close())
		s.refused(c, name)
		s.unlock(successor)
	}},
	{"HolderThatWasFrozen", freezing, func(s *scene) {
		b, c := s.open(), s.open()
		holder, _ := s.spawnHolder()
		holder.freeze()
		successor := s.granted(s.start(s.Context(), b), patience)
		holder.proceed()
		holder.thaw()
		holder.says(distlock.ErrLost.Error())
		holder.says("true")
		holder.says("") // it has closed its Locker and left
		s.refused(c, name)
		s.unlock(successor)
	}},
}}

type valueKey struct{}

var renewal = property{"Renewal", []check{
	{"ExpiredLockIsNotRetaken", freezing, func(s *scene) {
		b := s.open()
		holder, token := s.spawnHolder()
		holder.freeze()
		s.rises(token, s.cycle(b, name))
		holder.thaw()
		s.lasts(s.lock(b, "meanwhile"), s.TTL/2) // its renewal is overdue
		lease, err := b.Mutex(name).TryLock(s.Context())
		s.must(err)
		holder.proceed()
		holder.says(distlock.ErrLost.Error())
		s.unlock(lease)
	}},
	{"HolderOutlastsItsTTLAndItsContext", always, func(s *scene) {
		a, b := s.open(), s.open()
		ctx, cancel := context.WithTimeout(context.WithValue(s.Context(), valueKey{}, "kept"), patience)
		lease, err := a.Mutex(name).Lock(ctx)
		cancel()
		s.must(err)
		if _, limited := lease.Context().Deadline(); limited || lease.Context().Value(valueKey{}) != "kept" {
			s.Fatal("the lease's context must keep the values of Lock's, and nothing else")
		}
		waiter := s.queue(b, 2)
		s.lasts(lease, 3*s.TTL)
		if len(waiter) > 0 {
			s.Fatalf("the waiter stopped waiting: %+v", <-waiter)
		}
		s.unlock(lease)
		// However long ago it queued, its lease is as good as new.
		s.lasts(s.granted(waiter, prompt), s.TTL/2)
	}},
	{"HolderOutlastsACutConnection", func(g distlock.Guarantees) bool { return g.SurvivesReconnect }, func(s *scene) {
		a, b := s.open(), s.open()
		lease := s.lock(a, name)
		a.link.Cut()
		a.link.Heal()
		s.lasts(lease, s.TTL)
		a.link.LoseReply(0)
		s.lasts(lease, 2*s.TTL)
		s.refused(b, name)
		s.unlock(lease)
	}},
	{"NestedLockShowsTheLossOfTheOuter", always, func(s *scene) {
		a := s.open()
		err := a.Do(s.within(patience), name, func(ctx context.Context) error {
			return s.open().Do(ctx, "inner", func(ctx context.Context) error {
				s.must(s.Drop(s.Context(), s.prefix, name))
				s.ends(ctx, distlock.ErrLost, s.TTL)
				return nil
			})
		})
		s.expect("the outer Do", err, distlock.ErrLost)
	}},
}}

var toldFirst = property{"ToldFirst", []check{
	{"Blackhole", partitions, func(s *scene) { s.tellFirst(0) }},
	{"DroppedReplies", partitions, func(s *scene) {
		a := s.open()
		lease := s.lock(a, name)
		a.link.DropReplies()
		s.ends(lease.Context(), distlock.ErrLost, s.TTL)
		a.link.Heal()
		s.comesFree(s.open())
	}},
	{"BlackholeOnASlowLink", partitions, func(s *scene) { s.tellFirst(s.TTL / 40) }},
	{"Cut", network, func(s *scene) {
		a := s.open()
		lease := s.lock(a, name)
		a.link.Cut()
		limit := s.TTL
		if !s.guarantees.SurvivesReconnect {
			a = s.openPatient() // no renewal may cover for the store's own notice
			lease, limit = s.lock(a, name), prompt
			a.link.Cut()
		}
		s.ends(lease.Context(), distlock.ErrLost, limit)
	}},
	{"DroppedByTheStore", always, func(s *scene) {
		a := s.open()
		lease := s.lock(a, name)
		s.lasts(lease, s.TTL/8)
		s.must(s.Drop(s.Context(), s.prefix, name))
		s.ends(lease.Context(), distlock.ErrLost, s.TTL/3+prompt/2)
		s.expect("Unlock", lease.Unlock(s.Context()), distlock.ErrLost)
		s.comesFree(s.open())
	}},
}}

func (s *scene) tellFirst(delay time.Duration) {
	a, b := s.open(), s.open()
	s.cycle(a, name)
	a.link.Delay(delay)
	lease := s.lock(a, name)
	told := make(chan error, 1)
	go func() {
		told <- b.Do(s.Context(), name, func(context.Context) error {
			select {
			case <-lease.Context().Done(): // not Err, which would read the clock
				return nil
			default:
				return errors.New("the waiter has the lock, and the holder has not been told")
			}
		})
	}()
	s.awaitClaims(2)
	s.lasts(lease, s.TTL/2)
	a.link.Blackhole()
	s.must(receive(s, "the waiter gets the lock", told, patience))
	s.ends(lease.Context(), distlock.ErrLost, prompt)

	a.link.Heal()
	again := s.lock(a, name)
	s.rises(lease.Token(), again.Token())
	s.expect("the lost lease's Unlock", lease.Unlock(s.Context()), distlock.ErrLost)
	s.lasts(again, s.TTL)
	s.unlock(again)
}
