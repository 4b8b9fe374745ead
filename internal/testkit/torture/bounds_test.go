package torture

import (
	"context"
	"fmt"
	"testing/synctest"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/simstore"
	"github.com/distlock/distlock/once"
)

// checkBounds checks the contract's limits on the store that the storm has left, over links with no delay.
func (s *simulation) checkBounds() {
	const name, ttl = "calm", simulatedTTL
	var (
		lockers [5]*distlock.Locker
		links   [5][]*simstore.Link
		waits   [5]<-chan locktest.Outcome
	)
	leaving, leave := context.WithCancel(s.Context())
	defer leave()
	for i, ctx := range []context.Context{s.Context(), leaving, s.Context(), s.Context(), s.Context()} {
		for range s.servers {
			links[i] = append(links[i], new(simstore.Link))
		}
		lockers[i] = locktest.Succeeds(s.open(links[i], fmt.Sprint(i)))(s)
		defer s.close(lockers[i])
		waits[i] = locktest.Start(ctx, lockers[i], name)
		synctest.Wait()
	}
	// next returns the lease of the Locker whose turn it is, or nil.
	next := func(i int, limit time.Duration) *distlock.Lease {
		select {
		case got := <-waits[i]:
			if got.Err == nil {
				return got.Lease
			}
		case <-time.After(limit + 1):
		}
		s.fail("bound: Locker %d did not get the lock within %v", i, limit)
		return nil
	}
	lease := next(0, 0)
	sent := func() (total int) {
		for _, link := range links[2] {
			total = max(total, link.Count("try", "write"))
		}
		return total
	}
	before := sent()
	time.Sleep(10*ttl + time.Duration(s.seed%97)*ttl/291) // the rest happens at any point between two renewals
	if requests := sent() - before; requests > 10*12 {
		s.fail("noise: a waiter sent %d requests in ten TTLs", requests)
	}

	leave()
	synctest.Wait()
	if line := locktest.Succeeds(lockers[0].Inspect(s.Context(), name))(s); len(line.Holders)+len(line.Waiters) != 4 {
		s.fail("left: after one of five claims was withdrawn, the store has %+v", line)
	}
	if lease == nil || lease.Unlock(s.Context()) != nil {
		s.fail("loss: a healthy holder did not keep its lock")
	}
	if lease = next(2, s.wakeUp); lease == nil {
		return
	}

	// The holder and the next waiter die together.
	for _, link := range append(links[2], links[3]...) {
		link.Inject(simstore.Stall)
	}
	began := time.Now()
	select {
	case <-lease.Context().Done():
	case <-time.After(ttl*9/10 + 1):
		s.fail("bound: a holder that is cut off was not told within nine tenths of the TTL")
	}
	time.Sleep(ttl/10 - time.Microsecond) // a store may round its deadlines
	if len(waits[4]) > 0 {
		s.fail("bound: the lock passed on less than a tenth of the TTL after its holder was told")
	}
	if lease = next(4, ttl+2*s.tick+s.wakeUp-time.Since(began)); lease == nil {
		return
	}

	breakIt := func() {}
	for _, holder := range locktest.Succeeds(lockers[0].Inspect(s.Context(), name))(s).Holders {
		breakIt = func() { _ = lockers[0].Break(s.Context(), holder) }
	}
	breakIt()
	if time.Sleep(ttl/3 + 1); lease.Context().Err() == nil {
		s.fail("untold: a broken hold outlasted its next renewal")
	}
	lease, err := lockers[1].Mutex(name).TryLock(s.Context())
	if breakIt(); err != nil || lease.Unlock(s.Context()) != nil {
		s.fail("spared: the hold after a broken one did not last: %v", err)
	}
	if lockers[0].Guarantees().ResultBytes > 0 {
		s.checkLateResult(lockers[0], lockers[1])
	}
}

// checkLateResult has a function outlast its lease, and save its result after its successor has.
func (s *simulation) checkLateResult(slow, quick *distlock.Locker) {
	do := func(locker *distlock.Locker, value string, work func(), limit time.Duration) string {
		kept, _ := once.Do(s.Context(), locker, "calm", time.Hour, func(context.Context) ([]byte, error) {
			work()
			return []byte(value), nil
		}, distlock.WithMaxHold(limit))
		return string(kept)
	}
	do(slow, "older", func() { do(quick, "newer", func() {}, time.Hour) }, time.Second)
	if kept := do(quick, "again", func() {}, time.Hour); kept != "newer" {
		s.fail("result: %q was kept in place of the newer one", kept)
	}
}
