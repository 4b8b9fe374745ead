package conformance

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/faultnet"
	"github.com/distlock/distlock/internal/grace"
	"github.com/distlock/distlock/internal/timing"
)

const (
	// name is the lock that a check uses when it needs only one.
	name = "job"
	// longTTL keeps expiry and renewal out of a check, where they could hide a fault or fail a healthy lease.
	longTTL = time.Minute
	// prompt bounds an action that should be immediate. No heartbeat of longTTL comes within it.
	prompt = 8 * time.Second
	// deadlineSlack is how soon a call must return once its context has ended. It is less than a request's own timeout.
	deadlineSlack = 3 * time.Second
	// timeout bounds every other wait for which the contract gives no limit.
	timeout = 30 * time.Second
	// settle is how long a check watches for something that must not happen.
	settle = 250 * time.Millisecond
)

// A fixture gives one check its own prefix in the store, and the helpers that it uses.
type fixture struct {
	*testing.T
	Harness
	guarantees distlock.Guarantees
	prefix     string
	roles      *roles
	inspector  *distlock.Locker // counts claims if the harness cannot
}

func newFixture(t *testing.T, harness Harness, guarantees distlock.Guarantees, via adapter) *fixture {
	return &fixture{T: t, Harness: harness, guarantees: guarantees, prefix: "t" + strings.ToLower(rand.Text()[:10]), roles: newRoles(via)}
}

// A client is a Locker behind its own proxy.
type client struct {
	contender
	link *faultnet.Network
}

// opening limits how many Lockers open at once. Postgres starts a process for each
// connection, and sixty at once would starve the checks that are measuring time.
var opening = make(chan struct{}, 2)

// open returns a client whose holds do not expire during a check.
func (f *fixture) open(options ...distlock.Option) client {
	f.Helper()
	link, err := faultnet.New()
	f.must(err)
	f.Cleanup(link.Close)
	opening <- struct{}{}
	defer func() { <-opening }()
	locker, err := distlock.Open(f.Context(), f.URL, append([]distlock.Option{
		distlock.WithTTL(longTTL), distlock.WithPrefix(f.prefix), distlock.WithSetting(grace.KnownNew),
		distlock.WithSetting(func(config *driver.Config) { config.Dial = link.Dial }),
	}, options...)...)
	f.must(err)
	f.Cleanup(func() {
		link.Heal()
		_ = locker.Close() // the CleanEnd checks test this error
	})
	if used := link.Requests() > 0; used != f.guarantees.AcrossMachines {
		f.Fatalf("AcrossMachines is %t, but traffic through Config.Dial is %t", f.guarantees.AcrossMachines, used)
	}
	return client{contender{locker, f.roles}, link}
}

// openShortTTL is for a client whose expiry or renewal is the subject of a check.
func (f *fixture) openShortTTL() client {
	f.Helper()
	return f.open(distlock.WithTTL(f.TTL))
}

// recovery is how soon a waiter must have the lock of a holder that is gone.
func (f *fixture) recovery() time.Duration { return f.TTL + f.Tick + 1500*time.Millisecond }

func (f *fixture) within(limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(f.Context(), limit)
	f.Cleanup(cancel)
	return ctx
}

func (f *fixture) must(err error) {
	f.Helper()
	if err != nil {
		f.failWith(err, err.Error())
	}
}

// failWith ends the check. It may be repeated if a pause could have caused err.
func (f *fixture) failWith(err error, message string) {
	f.Helper()
	if errors.Is(err, distlock.ErrUnavailable) || errors.Is(err, distlock.ErrLost) || errors.Is(err, context.DeadlineExceeded) {
		timing.Miss(f.T, "%s", message)
	}
	f.Fatal(message)
}

// expect fails unless err matches want and none of the others.
func (f *fixture) expect(what string, err, want error, not ...error) {
	f.Helper()
	if !errors.Is(err, want) {
		f.failWith(err, fmt.Sprintf("%s: got %v, want %v", what, err, want))
	}
	for _, other := range not {
		if errors.Is(err, other) {
			f.Fatalf("%s: %v must not match %v", what, err, other)
		}
	}
}

func (f *fixture) lock(c client, name string) *distlock.Lease {
	f.Helper()
	return f.take(c.Mutex(name).Lock)
}

func (f *fixture) take(lock lockFunc) *distlock.Lease {
	f.Helper()
	lease, err := unlockingAtClose(f.within(timeout), lock)
	f.must(err)
	return lease
}

// unlockingAtClose calls lock, and unlocks as soon as Close asks, so that Close does not wait for a
// lease that a check has left.
func unlockingAtClose(ctx context.Context, lock lockFunc) (*distlock.Lease, error) {
	lease, err := lock(ctx)
	if err == nil {
		context.AfterFunc(lease.Context(), func() {
			if errors.Is(context.Cause(lease.Context()), distlock.ErrClosed) {
				_ = lease.Unlock(lease.Context()) // the context has ended, so the release goes on in the background
			}
		})
	}
	return lease, err
}

func (f *fixture) unlock(lease *distlock.Lease) {
	f.Helper()
	f.must(lease.Unlock(f.within(timeout)))
}

// cycle locks and unlocks, and returns the token.
func (f *fixture) cycle(c client, name string) int64 {
	f.Helper()
	lease := f.lock(c, name)
	f.unlock(lease)
	return lease.Token()
}

func (f *fixture) expectRefused(c client, name string) {
	f.Helper()
	f.expectBusy("TryLock of a held lock", c.Mutex(name).TryLock)
}

func (f *fixture) expectBusy(what string, try lockFunc) {
	f.Helper()
	_, err := try(f.Context())
	f.expect(what, err, distlock.ErrLocked, distlock.ErrUnavailable)
}

// expectExcluded is expectRefused for a holder with a short TTL, which a pause can cost its lease.
func (f *fixture) expectExcluded(c client, holder *distlock.Lease) {
	f.Helper()
	_, err := c.Mutex(name).TryLock(f.Context())
	if err == nil && holder.Context().Err() != nil {
		timing.Miss(f.T, "a healthy lease ended: %v", holder.Unlock(f.Context()))
	}
	f.expect("TryLock of a held lock", err, distlock.ErrLocked, distlock.ErrUnavailable)
}

// answered returns the error of a call that waits until its limit. It doubles the limit while the
// store has not answered in time.
func answered(call func(limit time.Duration) error) error {
	for limit := settle; ; limit *= 2 {
		if err := call(limit); !errors.Is(err, distlock.ErrUnavailable) || limit >= prompt {
			return err
		}
	}
}

// waitInVain returns the error of a Lock with WithWait.
func (f *fixture) waitInVain(c client) error {
	return answered(func(limit time.Duration) error {
		_, err := c.Mutex(name, distlock.WithWait(limit)).Lock(f.Context())
		return err
	})
}

func (f *fixture) expectWaiting(what string, waiter <-chan outcome) {
	f.Helper()
	select {
	case got := <-waiter:
		f.Fatalf("%s stopped waiting: %+v", what, got)
	case <-time.After(settle):
	}
}

func (f *fixture) expectRising(earlier, later int64) {
	f.Helper()
	if f.byReader(earlier) || f.byReader(later) {
		return
	}
	if f.guarantees.Fencing && (earlier <= 0 || later <= earlier) {
		f.Fatalf("token %d came after %d", later, earlier)
	}
	if !f.guarantees.Fencing && (earlier != 0 || later != 0) {
		f.Fatalf("tokens %d and %d from a backend without fencing", earlier, later)
	}
}

func (f *fixture) byReader(token int64) bool { return token == 0 && f.roles.adapter == asReader }

type outcome struct {
	lease *distlock.Lease
	err   error
}

// start calls Lock in the background.
func (f *fixture) start(ctx context.Context, c client) <-chan outcome {
	return f.startOn(ctx, c.Mutex(name).Lock)
}

func (*fixture) startOn(ctx context.Context, lock lockFunc) <-chan outcome {
	result := make(chan outcome, 1)
	go func() {
		lease, err := unlockingAtClose(ctx, lock)
		result <- outcome{lease, err}
	}()
	return result
}

// enqueue starts a Lock and waits until the store has that many claims.
func (f *fixture) enqueue(c client, claims int) <-chan outcome {
	f.Helper()
	before := c.link.Requests()
	result := f.start(f.Context(), c)
	if f.guarantees.AcrossMachines { // a store that keeps no waiters shows nothing else
		f.eventually("the waiter asks", timeout, func() bool { return c.link.Requests() > before })
	}
	f.awaitClaims(claims)
	return result
}

func (f *fixture) awaitGrant(result <-chan outcome, limit time.Duration) *distlock.Lease {
	f.Helper()
	got := receive(f, "the waiter gets the lock", result, limit)
	f.must(got.err)
	return got.lease
}

// awaitEnd waits for ctx to end, and checks the cause.
func (f *fixture) awaitEnd(ctx context.Context, cause error, limit time.Duration) {
	f.Helper()
	receive(f, "the lease's context ends", ctx.Done(), limit)
	f.expect("the cause", context.Cause(ctx), cause)
}

// staysHeld waits for span, and fails if the lease ends in that time.
func (f *fixture) staysHeld(lease *distlock.Lease, span time.Duration) {
	f.Helper()
	select {
	case <-lease.Context().Done():
		timing.Miss(f.T, "a healthy lease ended: %v", lease.Unlock(f.Context()))
	case <-time.After(span):
	}
}

func receive[T any](f *fixture, what string, from <-chan T, limit time.Duration) (value T) {
	f.Helper()
	select {
	case value = <-from:
	case <-time.After(limit):
		timing.Miss(f.T, "not within %v: %s", limit, what)
	}
	return value
}

func (f *fixture) eventually(what string, limit time.Duration, holds func() bool) {
	f.Helper()
	poll := time.NewTicker(20 * time.Millisecond)
	defer poll.Stop()
	for deadline := time.Now().Add(limit); !holds(); <-poll.C {
		if time.Now().After(deadline) {
			timing.Miss(f.T, "not within %v: %s", limit, what)
		}
	}
}

// awaitClaims waits until the store has that many holders and waiters. It does nothing if the store cannot show them.
func (f *fixture) awaitClaims(want int) {
	f.Helper()
	if f.Claims != nil || f.guarantees.Inspection {
		f.eventually(fmt.Sprintf("the store has %d claims", want), timeout/2, func() bool { return f.claims() == want })
	}
}

func (f *fixture) claims() int {
	f.Helper()
	if f.Claims != nil {
		claims, err := f.Claims(f.Context(), f.prefix, name)
		f.must(err)
		return claims
	}
	if f.inspector == nil {
		f.inspector = f.open().Locker
	}
	line, err := f.inspector.Inspect(f.Context(), name)
	f.must(err)
	return len(line.Holders) + len(line.Waiters)
}

// awaitFree checks that another Locker gets the lock long before longTTL is over.
func (f *fixture) awaitFree(other client) {
	f.Helper()
	f.unlock(f.awaitGrant(f.start(f.Context(), other), prompt))
	f.awaitClaims(0)
}
