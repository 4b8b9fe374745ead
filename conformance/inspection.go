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
	"github.com/distlock/distlock/internal/timing"
	"github.com/distlock/distlock/once"
)

// awaitQueue calls Inspect until ready accepts the result. A store may receive owner metadata after the claim.
func (f *fixture) awaitQueue(c client, ready func(distlock.Line) bool) (queue distlock.Line) {
	f.Helper()
	defer func() {
		if f.Failed() {
			f.Logf("the queue is %+v", queue)
		}
	}()
	f.eventually("Inspect shows the claims", prompt, func() bool {
		var err error
		queue, err = c.Inspect(f.Context(), name)
		f.must(err)
		return ready(queue)
	})
	return queue
}

func (f *fixture) awaitHolder(c client, lease *distlock.Lease) distlock.Claimant {
	f.Helper()
	return f.awaitQueue(c, func(queue distlock.Line) bool {
		return len(queue.Holders) == 1 && queue.Holders[0].PID != 0 && queue.Holders[0].Token == lease.Token()
	}).Holders[0]
}

var inspection = property{"Inspection", []check{
	{"HoldersAndWaitersAreShown", hasInspection, func(f *fixture) {
		const label = "billing \"1\"\n:é"
		a, operator := f.open(distlock.WithOwner(label)), f.open()
		began := time.Now().Truncate(time.Millisecond)
		holder := f.awaitHolder(operator, f.lock(a, name))
		host, _ := os.Hostname()
		if holder.Owner != label || holder.Host != host || holder.PID != os.Getpid() || holder.Foreign || holder.Shared ||
			holder.Since.Before(began) || holder.Since.After(time.Now()) {
			f.Fatalf("the holder is shown as %+v", holder)
		}
		if !f.guarantees.Fair {
			return
		}
		for i, owner := range []string{"first", "second"} {
			f.enqueue(f.open(distlock.WithOwner(owner)), i+2)
		}
		f.awaitQueue(operator, func(queue distlock.Line) bool {
			return len(queue.Holders) == 1 && len(queue.Waiters) == 2 && queue.Waiters[0].Owner == "first" &&
				queue.Waiters[1].Owner == "second"
		})
	}},
	{"HoldIsTimedFromItsGrant", hasInspection, func(f *fixture) {
		a, b := f.open(), f.openShortTTL()
		first := f.lock(a, name)
		waiter := f.enqueue(b, 2)
		f.expectWaiting("the waiter", waiter)
		for _, waiting := range f.awaitQueue(a, func(distlock.Line) bool { return true }).Waiters {
			if !waiting.HeldSince.IsZero() {
				f.Fatalf("a waiter is shown as %+v", waiting)
			}
		}
		released := time.Now()
		f.unlock(first)
		lease, granted := f.awaitGrant(waiter, prompt), time.Now()
		f.staysHeld(lease, f.TTL/2) // a store may learn the time from the first renewal, which must not replace it
		timed := func(queue distlock.Line) bool { return len(queue.Holders) == 1 && !queue.Holders[0].HeldSince.IsZero() }
		since := f.awaitQueue(a, timed).Holders[0].HeldSince
		if since.Before(released.Add(-settle/2)) || since.After(granted.Add(settle/2)) {
			f.Fatalf("a grant between %v and %v is shown at %v", released, granted, since)
		}
		if again := f.awaitQueue(a, timed).Holders[0].HeldSince; !again.Equal(since) {
			f.Fatalf("the time of the grant went from %v to %v", since, again)
		}
	}},
	{"ListIsByPrefix", hasInspection, func(f *fixture) {
		want := map[string]bool{}
		var a client
		for i, held := range append(slices.Clone(awkwardNames[:32]), "a\x00b", "\xff\xfe", strings.Repeat("\xff", 1024)) {
			if i%12 == 0 {
				a = f.open()
			}
			f.lock(a, held)
			want[held] = true
		}
		f.cycle(a, "a past one")
		f.lock(f.open(distlock.WithPrefix(f.prefix+"x")), "another prefix")
		list := func(ctx context.Context) ([]byte, error) {
			for _, prefix := range []string{"", "a", "a/", "%", "%{", "*", "[", ".", "\xff", "none"} {
				var got []string
				for queue, err := range a.List(ctx, prefix) {
					if err != nil || len(queue.Holders) != 1 {
						return nil, fmt.Errorf("under %q: %+v, %w", prefix, queue, err)
					}
					got = append(got, queue.Name)
				}
				wanted := slices.DeleteFunc(slices.Sorted(maps.Keys(want)), func(held string) bool {
					return !strings.HasPrefix(held, prefix)
				})
				slices.Sort(got)
				if !slices.Equal(got, wanted) {
					return nil, fmt.Errorf("under %q: got %.20q, want %.20q", prefix, got, wanted)
				}
			}
			return nil, nil
		}
		var err error
		if hasResults(f.guarantees) { // List must show neither results nor the lock that once.Do takes
			f.expectResult(a, "a result", "", "")
			_, err = once.Do(f.Context(), a.Locker, "a key", time.Second, list)
		} else {
			_, err = list(f.Context())
		}
		f.must(err)
		for _, err := range a.List(f.Context(), "") {
			f.must(err)
			break // a driver must stop when it is told to
		}
	}},
	{"BreakTellsTheHolderAndLetsTheWaiterIn", hasInspection, func(f *fixture) {
		a, b, operator := f.openShortTTL(), f.open(), f.open()
		lease := f.lock(a, name)
		waiter := f.enqueue(b, 2)
		f.must(operator.Break(f.Context(), f.awaitHolder(operator, lease)))
		next := f.awaitGrant(waiter, prompt)
		f.awaitDropped(lease)
		f.expectRising(lease.Token(), next.Token())
		f.expectRefused(a, name)
		f.unlock(next)
	}},
	{"BreakSparesALaterHold", hasInspection, func(f *fixture) {
		a, operator := f.open(), f.open()
		earlier := f.lock(a, name)
		inspected := f.awaitHolder(operator, earlier)
		f.unlock(earlier)
		f.awaitQueue(operator, func(queue distlock.Line) bool { return len(queue.Holders)+len(queue.Waiters) == 0 })
		f.expect("Break of a free lock", operator.Break(f.Context(), inspected), distlock.ErrLost)
		later := f.lock(a, name)
		f.expect("Break of a later hold", operator.Break(f.Context(), inspected), distlock.ErrLost)
		f.awaitHolder(operator, later)
		f.expect("Break of a later hold", operator.Break(f.Context(), inspected), distlock.ErrLost)
		f.expectRefused(operator, name)
		f.unlock(later)
	}},
	{"BreakEndsNoOtherLockUnannounced", hasInspection, func(f *fixture) {
		a, operator := f.openShortTTL(), f.open()
		other := f.lock(a, "other")
		holder := f.awaitHolder(operator, f.lock(a, name))
		f.eventually("the other lock shows its own token", prompt, func() bool {
			line, _ := operator.Inspect(f.Context(), "other")
			return len(line.Holders) == 1 && line.Holders[0].Token == other.Token()
		})
		f.must(operator.Break(f.Context(), holder))
		if holder.OtherLocks == 0 {
			f.staysHeld(other, f.TTL/2)
		} else if f.awaitEnd(other.Context(), distlock.ErrLost, f.TTL+prompt); holder.OtherLocks != 1 {
			f.Fatalf("%d other locks were announced", holder.OtherLocks)
		}
	}},
	{"SharedHoldersAreShownAndBrokenAlone", allOf(hasInspection, hasPermits), func(f *fixture) {
		var leases []*distlock.Lease
		for _, owner := range []string{"0", "1"} {
			leases = append(leases, f.take(f.open(distlock.WithOwner(owner), distlock.WithTTL(f.TTL)).Semaphore(name, 2).Lock))
		}
		operator := f.open()
		waiter := f.startOn(f.Context(), f.open().Semaphore(name, 2).Lock)
		queue := f.awaitQueue(operator, func(queue distlock.Line) bool {
			return len(queue.Holders) == 2 && len(queue.Waiters) == 1 && !slices.ContainsFunc(queue.Holders, func(c distlock.Claimant) bool {
				return !c.Shared || c.Permits != 2 || c.Token != 0
			})
		})
		f.must(operator.Break(f.Context(), queue.Holders[slices.IndexFunc(queue.Holders, func(c distlock.Claimant) bool { return c.Owner == "1" })]))
		f.awaitGrant(waiter, prompt)
		f.awaitDropped(leases[1])
		f.staysHeld(leases[0], f.TTL/2)
	}},
	{"OutageIsReported", allOf(hasInspection, network), func(f *fixture) {
		a := f.open()
		a.link.Blackhole()
		began := time.Now()
		_, err := a.Inspect(f.within(100*time.Millisecond), name)
		f.expect("Inspect", err, context.DeadlineExceeded)
		err = nil
		for _, err = range a.List(f.within(100*time.Millisecond), "") {
		}
		f.expect("List", err, context.DeadlineExceeded)
		if time.Since(began) > deadlineSlack {
			timing.Miss(f.T, "Inspect and List took %v", time.Since(began))
		}
		a.link.Cut()
		_, err = a.Inspect(f.Context(), name)
		f.expect("Inspect", err, distlock.ErrUnavailable)
		f.lock(f.open(), name)
		a.link.Heal()
		f.eventually("Inspect works again", timeout, func() bool {
			line, _ := a.Inspect(f.Context(), name)
			return len(line.Holders) == 1
		})
	}},
}}
