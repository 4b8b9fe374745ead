package conformance

import (
	"context"
	"crypto/rand"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/faultnet"
)

const (
	// name is the lock that a check uses when it needs only one.
	name = "job"
	// prompt is the most that "at once" may take on a busy machine.
	prompt = time.Second
	// longTTL is used where neither expiry nor a heartbeat may cover for the backend.
	longTTL = 30 * time.Second
	// patience bounds every wait for which the contract has no figure.
	patience = 20 * time.Second
)

// A scene is one check's view of the store.
type scene struct {
	*testing.T
	Harness
	guarantees distlock.Guarantees
	prefix     string
	cast       *cast
}

func newScene(t *testing.T, harness Harness, guarantees distlock.Guarantees, through adapter) *scene {
	return &scene{T: t, Harness: harness, guarantees: guarantees, prefix: "t" + strings.ToLower(rand.Text()[:10]), cast: newCast(through)}
}

// A client is a Locker behind its own proxy.
type client struct {
	contender
	link *faultnet.Network
}

// opening spreads out the Lockers of a stage. Where each connection is a process,
// sixty at once would starve the checks that are already measuring time.
var opening = make(chan struct{}, 2)

func (s *scene) open(options ...distlock.Option) client {
	s.Helper()
	link, err := faultnet.New()
	s.must(err)
	s.Cleanup(link.Close)
	opening <- struct{}{}
	defer func() { <-opening }()
	locker, err := distlock.Open(s.Context(), s.URL, append([]distlock.Option{
		distlock.WithTTL(s.TTL), distlock.WithPrefix(s.prefix),
		func(config *driver.Config) { config.Dial = link.Dial },
	}, options...)...)
	s.must(err)
	s.Cleanup(func() {
		link.Heal()
		_ = locker.Close() // CleanEnd checks it
	})
	if used := link.Requests() > 0; used != s.guarantees.AcrossMachines {
		s.Fatalf("AcrossMachines is %t, but traffic through Config.Dial is %t", s.guarantees.AcrossMachines, used)
	}
	return client{contender{locker, s.cast}, link}
}

// openPatient opens a client whose holds do not expire during a check.
func (s *scene) openPatient() client {
	s.Helper()
	return s.open(distlock.WithTTL(longTTL))
}

// recovery is how soon a waiter must have the lock of a holder that is gone.
func (s *scene) recovery() time.Duration { return s.TTL + s.Tick + 1500*time.Millisecond }

func (s *scene) within(limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(s.Context(), limit)
	s.Cleanup(cancel)
	return ctx
}

func (s *scene) must(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

// expect fails unless err matches want and none of the others.
func (s *scene) expect(what string, err, want error, not ...error) {
	s.Helper()
	if !errors.Is(err, want) {
		s.Fatalf("%s: got %v, want %v", what, err, want)
	}
	for _, other := range not {
		if errors.Is(err, other) {
			s.Fatalf("%s: %v must not match %v", what, err, other)
		}
	}
}

func (s *scene) lock(c client, name string) *distlock.Lease {
	s.Helper()
	lease, err := c.Mutex(name).Lock(s.within(patience))
	s.must(err)
	return lease
}

func (s *scene) unlock(lease *distlock.Lease) {
	s.Helper()
	s.must(lease.Unlock(s.within(patience)))
}

// cycle locks and unlocks, and returns the token.
func (s *scene) cycle(c client, name string) int64 {
	s.Helper()
	lease := s.lock(c, name)
	s.unlock(lease)
	return lease.Token()
}

func (s *scene) refused(c client, name string) {
	s.Helper()
	_, err := c.Mutex(name).TryLock(s.Context())
	s.expect("TryLock of a held lock", err, distlock.ErrLocked, distlock.ErrUnavailable)
}

func (s *scene) rises(earlier, later int64) {
	s.Helper()
	if s.byReader(earlier) || s.byReader(later) {
		return
	}
	if s.guarantees.Fencing && (earlier <= 0 || later <= earlier) {
		s.Fatalf("token %d came after %d", later, earlier)
	}
	if !s.guarantees.Fencing && (earlier != 0 || later != 0) {
		s.Fatalf("tokens %d and %d from a backend without fencing", earlier, later)
	}
}

func (s *scene) byReader(token int64) bool { return token == 0 && s.cast.adapter == asReader }

type outcome struct {
	lease *distlock.Lease
	err   error
}

// start calls Lock in the background.
func (s *scene) start(ctx context.Context, c client) <-chan outcome {
	return s.startOn(ctx, c.Mutex(name).Lock)
}

func (*scene) startOn(ctx context.Context, lock lockFunc) <-chan outcome {
	result := make(chan outcome, 1)
	go func() {
		lease, err := lock(ctx)
		result <- outcome{lease, err}
	}()
	return result
}

// queue starts a Lock and waits until the store has that many claims.
func (s *scene) queue(c client, claims int) <-chan outcome {
	s.Helper()
	result := s.start(s.Context(), c)
	s.awaitClaims(claims)
	return result
}

func (s *scene) granted(result <-chan outcome, limit time.Duration) *distlock.Lease {
	s.Helper()
	got := receive(s, "the waiter gets the lock", result, limit)
	s.must(got.err)
	return got.lease
}

// ends waits for ctx to end, and checks why.
func (s *scene) ends(ctx context.Context, cause error, limit time.Duration) {
	s.Helper()
	receive(s, "the lease's context ends", ctx.Done(), limit)
	s.expect("the cause", context.Cause(ctx), cause)
}

// lasts watches a lease for a while.
func (s *scene) lasts(lease *distlock.Lease, span time.Duration) {
	s.Helper()
	select {
	case <-lease.Context().Done():
		s.Fatalf("a healthy lease ended: %v", lease.Unlock(s.Context()))
	case <-time.After(span):
	}
}

func receive[T any](s *scene, what string, from <-chan T, limit time.Duration) (value T) {
	s.Helper()
	select {
	case value = <-from:
	case <-time.After(limit):
		s.Fatalf("not within %v: %s", limit, what)
	}
	return value
}

func (s *scene) eventually(what string, limit time.Duration, holds func() bool) {
	s.Helper()
	poll := time.NewTicker(10 * time.Millisecond)
	defer poll.Stop()
	for deadline := time.Now().Add(limit); !holds(); <-poll.C {
		if time.Now().After(deadline) {
			s.Fatalf("not within %v: %s", limit, what)
		}
	}
}

// awaitClaims does nothing on a backend that has no queue to look at.
func (s *scene) awaitClaims(want int) {
	s.Helper()
	if !s.guarantees.Fair {
		return
	}
	s.eventually("the store has the expected number of claims", patience/2, func() bool {
		claims, err := s.Claims(s.Context(), s.prefix, name)
		s.must(err)
		return claims == want
	})
}

// comesFree checks that another Locker gets the lock long before longTTL is over.
func (s *scene) comesFree(other client) {
	s.Helper()
	s.unlock(s.granted(s.start(s.Context(), other), 5*prompt))
	s.awaitClaims(0)
}
