package conformance

import (
	"context"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/once"
)

func inspectable(g distlock.Guarantees) bool { return g.Inspection }

// line waits until Inspect shows what ready asks for: a store may learn some details late.
func (s *scene) line(c client, ready func(distlock.Line) bool) (line distlock.Line) {
	s.Helper()
	defer func() {
		if s.Failed() {
			s.Logf("the line is %+v", line)
		}
	}()
	s.eventually("Inspect shows the claims", 5*prompt, func() bool {
		var err error
		line, err = c.Inspect(s.Context(), name)
		s.must(err)
		return ready(line)
	})
	return line
}

func (s *scene) holder(c client, lease *distlock.Lease) distlock.Claimant {
	s.Helper()
	return s.line(c, func(line distlock.Line) bool {
		return len(line.Holders) == 1 && line.Holders[0].PID != 0 && line.Holders[0].Token == lease.Token()
	}).Holders[0]
}

var inspection = property{"Inspection", []check{
	{"HoldersAndWaitersAreShown", inspectable, func(s *scene) {
		const label = "billing \"1\"\n:é"
		a, operator := s.open(distlock.WithOwner(label)), s.open()
		s.line(operator, func(line distlock.Line) bool { return len(line.Holders)+len(line.Waiters) == 0 })
		began := time.Now().Truncate(time.Millisecond)
		holder := s.holder(operator, s.lock(a, name))
		host, _ := os.Hostname()
		if holder.Owner != label || holder.Host != host || holder.PID != os.Getpid() || holder.Foreign || holder.Shared ||
			holder.Since.Before(began) || holder.Since.After(time.Now()) {
			s.Fatalf("the holder is shown as %+v", holder)
		}
		if !s.guarantees.Fair {
			return
		}
		for i, owner := range []string{"first", "second"} {
			s.queue(s.open(distlock.WithOwner(owner), distlock.WithTTL(longTTL)), i+2)
		}
		s.line(operator, func(line distlock.Line) bool {
			return len(line.Holders) == 1 && len(line.Waiters) == 2 && line.Waiters[0].Owner == "first" && line.Waiters[1].Owner == "second"
		})
	}},
	{"ListIsByPrefix", inspectable, func(s *scene) {
		want := map[string]bool{}
		var a client
		for i, held := range append(slices.Clone(awkwardNames[:32]), "a\x00b", "\xff\xfe", strings.Repeat("\xff", 1024)) {
			if i%12 == 0 {
				a = s.openPatient()
			}
			s.lock(a, held)
			want[held] = true
		}
		s.cycle(a, "a past one")
		s.lock(s.open(distlock.WithPrefix(s.prefix+"x")), "another prefix")
		list := func(ctx context.Context) ([]byte, error) {
			for _, prefix := range []string{"", "a", "a/", "%", "%{", "*", "[", ".", "\xff", "none"} {
				var got []string
				for line, err := range a.List(ctx, prefix) {
					if err != nil || len(line.Holders) != 1 {
						return nil, fmt.Errorf("under %q: %+v, %w", prefix, line, err)
					}
					got = append(got, line.Name)
				}
				wanted := slices.DeleteFunc(slices.Sorted(maps.Keys(want)), func(held string) bool { return !strings.HasPrefix(held, prefix) })
				if slices.Sort(got); !slices.Equal(got, wanted) {
					return nil, fmt.Errorf("under %q: got %.20q, want %.20q", prefix, got, wanted)
				}
			}
			return nil, nil
		}
		var err error
		if keeping(s.guarantees) { // its lock and its results must not show
			s.gives(a, "a result", "", "")
			_, err = once.Do(s.Context(), a.Locker, "a key", time.Second, list)
		} else {
			_, err = list(s.Context())
		}
		s.must(err)
		for _, err := range a.List(s.Context(), "") {
			s.must(err)
			break // a driver must stop when it is told to
		}
	}},
	{"BreakTellsTheHolderAndLetsTheWaiterIn", inspectable, func(s *scene) {
		a, b, operator := s.open(), s.openPatient(), s.open()
		lease := s.lock(a, name)
		waiter := s.queue(b, 2)
		s.must(operator.Break(s.Context(), s.holder(operator, lease)))
		next := s.granted(waiter, prompt)
		s.ends(lease.Context(), distlock.ErrLost, s.TTL/3+prompt/2)
		s.rises(lease.Token(), next.Token())
		s.expect("the broken lease's Unlock", lease.Unlock(s.Context()), distlock.ErrLost)
		s.refused(a, name)
		s.unlock(next)
	}},
	{"BreakSparesALaterHold", inspectable, func(s *scene) {
		a, operator := s.openPatient(), s.open()
		earlier := s.lock(a, name)
		inspected := s.holder(operator, earlier)
		s.unlock(earlier)
		s.expect("Break of a free lock", operator.Break(s.Context(), inspected), distlock.ErrLost)
		later := s.lock(a, name)
		s.expect("Break of a later hold", operator.Break(s.Context(), inspected), distlock.ErrLost)
		s.holder(operator, later)
		s.expect("Break of a later hold", operator.Break(s.Context(), inspected), distlock.ErrLost)
		s.refused(operator, name)
		s.unlock(later)
	}},
	{"BreakEndsNoOtherLockUnannounced", inspectable, func(s *scene) {
		a, operator := s.open(), s.open()
		other := s.lock(a, "other")
		holder := s.holder(operator, s.lock(a, name))
		s.must(operator.Break(s.Context(), holder))
		if holder.OtherLocks == 0 {
			s.lasts(other, s.TTL/2)
		} else if s.ends(other.Context(), distlock.ErrLost, s.TTL); holder.OtherLocks != 1 {
			s.Fatalf("%d other locks were announced", holder.OtherLocks)
		}
	}},
	{"SharedHoldersAreShownAndBrokenAlone", allOf(inspectable, permitting), func(s *scene) {
		var leases []*distlock.Lease
		for _, owner := range []string{"0", "1"} {
			lease, err := s.open(distlock.WithOwner(owner)).Semaphore(name, 2).Lock(s.within(patience))
			s.must(err)
			leases = append(leases, lease)
		}
		operator := s.open()
		waiter := s.startOn(s.Context(), s.openPatient().Semaphore(name, 2).Lock)
		line := s.line(operator, func(line distlock.Line) bool {
			return len(line.Holders) == 2 && len(line.Waiters) == 1 && !slices.ContainsFunc(line.Holders, func(c distlock.Claimant) bool {
				return !c.Shared || c.Permits != 2 || c.Token != 0
			})
		})
		s.must(operator.Break(s.Context(), line.Holders[slices.IndexFunc(line.Holders, func(c distlock.Claimant) bool { return c.Owner == "1" })]))
		s.granted(waiter, prompt)
		s.ends(leases[1].Context(), distlock.ErrLost, s.TTL/3+prompt/2)
		s.lasts(leases[0], s.TTL/2)
	}},
	{"OutageIsReported", allOf(inspectable, network), func(s *scene) {
		a := s.open()
		a.link.Blackhole()
		began := time.Now()
		_, err := a.Inspect(s.within(100*time.Millisecond), name)
		s.expect("Inspect", err, context.DeadlineExceeded)
		err = nil
		for _, err = range a.List(s.within(100*time.Millisecond), "") {
		}
		if s.expect("List", err, context.DeadlineExceeded); time.Since(began) > prompt {
			s.Fatalf("they took %v", time.Since(began))
		}
	}},
}}
