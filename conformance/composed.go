package conformance

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/timing"
)

var severalNames = property{"SeveralNames", []check{
	{"AllOrNone", always, func(f *fixture) {
		a, b := f.open(), f.open()
		blocker := f.lock(b, name)
		names := []string{"z", name, "a", "z"}
		f.expectBusy("TryLock", a.MultiMutex(names).TryLock)
		before := map[string]int64{"a": f.cycle(b, "a"), name: blocker.Token(), "z": f.cycle(b, "z")}
		waiter := f.startOn(f.Context(), a.MultiMutex(names).Lock)
		f.expectWaiting("the caller", waiter)
		f.unlock(blocker)
		lease := f.awaitGrant(waiter, prompt)
		for _, held := range names {
			f.expectRefused(b, held)
			token, _ := distlock.TokenFrom(lease.Context(), held)
			f.expectRising(before[held], token)
			if f.guarantees.Inspection {
				f.eventually("the store shows the token of "+held, prompt, func() bool {
					line, err := b.Inspect(f.Context(), held)
					return err == nil && len(line.Holders) == 1 && line.Holders[0].Token == token
				})
			}
		}
		f.unlock(lease)
		f.take(b.MultiMutex(names).TryLock)
	}},
	{"OppositeOrdersDoNotDeadlock", always, func(f *fixture) {
		var mutexes []distlock.Mutex
		for _, names := range [][]string{{"a", "b"}, {"b", "a"}, {"c", "b", "a"}, {"b", "c", "b"}} {
			mutexes = append(mutexes, f.open().MultiMutex(names))
		}
		f.guarantees.Fencing = false // the leases' own tokens are 0
		f.contend(mutexes, 8)
	}},
	{"LosingOneEndsTheLease", always, func(f *fixture) {
		lease := f.take(f.openShortTTL().MultiMutex([]string{"a", name, "z"}).Lock)
		f.must(f.Drop(f.Context(), f.prefix, name))
		f.awaitEnd(lease.Context(), distlock.ErrLost, f.TTL/3+prompt)
		// The other names are released even if Unlock is never called.
		f.take(f.open().MultiMutex([]string{"a", "z"}).Lock)
		f.expect("Unlock", lease.Unlock(f.Context()), distlock.ErrLost)
	}},
}}

// A term is one run of a leader's function.
type term struct {
	ctx  context.Context
	stop chan struct{}
}

// campaign runs Lead with a function that returns when the term's stop channel is closed.
func (f *fixture) campaign(ctx context.Context, c client, leaders *atomic.Int32) (terms <-chan term, ended <-chan error) {
	begun, result := make(chan term, 8), make(chan error, 1)
	go func() {
		result <- c.Lead(ctx, name, func(ctx context.Context) error {
			defer leaders.Add(-1)
			if leaders.Add(1) != 1 {
				return errors.New("two leaders at once")
			}
			current := term{ctx, make(chan struct{})}
			begun <- current
			select {
			case <-current.stop:
			case <-f.Context().Done():
			}
			return nil
		})
	}()
	return begun, result
}

var leadership = property{"Leadership", []check{
	{"SuccessorStartsOnceTheLeaderHasWoundUp", always, func(f *fixture) {
		var leaders atomic.Int32
		ctx, shutDown := context.WithCancel(f.Context())
		defer shutDown()
		terms, ended := f.campaign(ctx, f.openShortTTL(), &leaders)
		first := receive(f, "the first leads", terms, timeout)
		nextTerms, nextEnded := f.campaign(f.Context(), f.open(), &leaders)
		f.awaitClaims(2)
		shutDown()
		f.awaitEnd(first.ctx, context.Canceled, prompt)
		select {
		case err := <-nextEnded:
			// The leader's own context has ended, so only the end of its call shows whether its lease lasted.
			close(first.stop)
			f.expect("Lead", receive(f, "Lead returns", ended, prompt), distlock.ErrLost)
			timing.Miss(f.T, "the leader lost its lock while it was finishing: %v", err)
		case <-time.After(f.recovery()):
		}
		close(first.stop)
		f.expect("Lead", receive(f, "Lead returns", ended, prompt), context.Canceled, distlock.ErrLost)
		close(receive(f, "the next leads", nextTerms, prompt).stop)
		f.must(receive(f, "Lead returns with its function", nextEnded, prompt))
	}},
	{"CandidateIsNotStarvedByLocks", fair, func(f *fixture) {
		ctx, stop := context.WithCancel(f.Context())
		var busy sync.WaitGroup
		defer busy.Wait()
		defer stop()
		lease := f.lock(f.open(), name)
		for range 3 {
			c := f.open()
			busy.Go(func() {
				for c.Do(ctx, name, func(context.Context) error { time.Sleep(100 * time.Millisecond); return nil }) == nil {
				}
			})
		}
		f.awaitClaims(4) // from now on the queue is never empty
		f.unlock(lease)
		f.must(f.open().Lead(f.within(timeout), name, func(context.Context) error { return nil }))
	}},
	{"LeaderCampaignsAgainAfterALoss", always, func(f *fixture) {
		var leaders atomic.Int32
		terms, ended := f.campaign(f.Context(), f.openShortTTL(), &leaders)
		first := receive(f, "the Locker leads", terms, timeout)
		f.must(f.Drop(f.Context(), f.prefix, name))
		f.awaitEnd(first.ctx, distlock.ErrLost, f.TTL/3+prompt)
		close(first.stop)
		second := receive(f, "the Locker leads again", terms, timeout)
		earlier, _ := distlock.TokenFrom(first.ctx, name)
		later, _ := distlock.TokenFrom(second.ctx, name)
		f.expectRising(earlier, later)
		close(second.stop)
		f.must(receive(f, "Lead returns with its function", ended, prompt))
	}},
}}
