package conformance

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock"
)

var severalNames = property{"SeveralNames", []check{
	{"AllOrNone", always, func(s *scene) {
		a, b := s.openPatient(), s.openPatient()
		blocker := s.lock(b, name)
		names := []string{"z", name, "a", "z"}
		s.busy("TryLock", a.MultiMutex(names).TryLock)
		s.busy("WithWait", a.MultiMutex(names, distlock.WithWait(prompt)).Lock)
		before := max(s.cycle(b, "a"), s.cycle(b, "z"))
		waiter := s.startOn(s.Context(), a.MultiMutex(names).Lock)
		s.stillWaits("the caller", waiter)
		s.unlock(blocker)
		lease := s.granted(waiter, 2*prompt)
		for _, held := range names {
			s.refused(b, held)
			token, found := distlock.TokenFrom(lease.Context(), held)
			if s.rises(min(before, blocker.Token()), token); !found || lease.Token() != 0 {
				s.Fatalf("%s: found %t, and the lease's own token is %d", held, found, lease.Token())
			}
		}
		s.unlock(lease)
		s.take(b.MultiMutex(names).TryLock)
	}},
	{"OppositeOrdersDoNotDeadlock", always, func(s *scene) {
		var mutexes []distlock.Mutex
		for _, names := range [][]string{{"a", "b"}, {"b", "a"}, {"c", "b", "a"}, {"b", "c", "b"}} {
			mutexes = append(mutexes, s.openPatient().MultiMutex(names))
		}
		s.guarantees.Fencing = false // the leases' own tokens are 0
		s.contend(mutexes, 8)
	}},
	{"LosingOneEndsTheLease", always, func(s *scene) {
		lease := s.take(s.open().MultiMutex([]string{"a", name, "z"}).Lock)
		s.must(s.Drop(s.Context(), s.prefix, name))
		s.ends(lease.Context(), distlock.ErrLost, s.TTL/3+prompt)
		// The rest go even if Unlock is never called.
		s.granted(s.startOn(s.Context(), s.open().MultiMutex([]string{"a", "z"}).Lock), s.recovery())
		s.expect("Unlock", lease.Unlock(s.Context()), distlock.ErrLost)
	}},
}}

// A term is one run of a leader's function.
type term struct {
	ctx  context.Context
	stop chan struct{}
}

// campaign runs Lead with a function that returns when its term's stop is closed.
func (s *scene) campaign(ctx context.Context, c client, leaders *atomic.Int32) (terms <-chan term, ended <-chan error) {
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
			case <-s.Context().Done():
			}
			return nil
		})
	}()
	return begun, result
}

var leadership = property{"Leadership", []check{
	{"SuccessorStartsOnceTheLeaderHasWoundUp", always, func(s *scene) {
		var leaders atomic.Int32
		ctx, shutDown := context.WithCancel(s.Context())
		defer shutDown()
		terms, ended := s.campaign(ctx, s.open(), &leaders)
		first := receive(s, "the first leads", terms, patience)
		nextTerms, nextEnded := s.campaign(s.Context(), s.open(), &leaders)
		s.awaitClaims(2)
		shutDown()
		s.ends(first.ctx, context.Canceled, prompt)
		select {
		case err := <-nextEnded:
			s.Fatalf("while the leader wound up: %v", err)
		case <-time.After(s.recovery()):
		}
		close(first.stop)
		s.expect("Lead", receive(s, "Lead returns", ended, prompt), context.Canceled, distlock.ErrLost)
		close(receive(s, "the next leads", nextTerms, prompt).stop)
		s.must(receive(s, "Lead returns with its function", nextEnded, 2*prompt))
	}},
	{"LeaderCampaignsAgainAfterALoss", always, func(s *scene) {
		var leaders atomic.Int32
		terms, ended := s.campaign(s.Context(), s.open(), &leaders)
		first := receive(s, "it leads", terms, patience)
		s.must(s.Drop(s.Context(), s.prefix, name))
		s.ends(first.ctx, distlock.ErrLost, s.TTL/3+prompt)
		close(first.stop)
		second := receive(s, "it leads again", terms, patience)
		earlier, _ := distlock.TokenFrom(first.ctx, name)
		later, _ := distlock.TokenFrom(second.ctx, name)
		s.rises(earlier, later)
		close(second.stop)
		s.must(receive(s, "Lead returns with its function", ended, 2*prompt))
	}},
}}
