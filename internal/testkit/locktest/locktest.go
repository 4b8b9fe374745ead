// Package locktest has the steps that tests of every backend share.
package locktest

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/faultnet"
	"github.com/distlock/distlock/internal/grace"
	"github.com/distlock/distlock/internal/timing"
)

// Timeout bounds every wait that has no figure of its own.
const Timeout = 30 * time.Second

// Prompt bounds the wait for a wake-up. With the default TTL, no heartbeat comes within it.
const Prompt = 8 * time.Second

// Secret is the password that tests give to Open. No error may show it.
const Secret = "s3cr3t-pw"

// Must ends the test if there is an error. Under timing.Run, a pause may excuse an outage or a loss.
func Must(t testing.TB, err error) {
	t.Helper()
	if errors.Is(err, distlock.ErrUnavailable) || errors.Is(err, distlock.ErrLost) {
		timing.Miss(t, "%v", err)
	} else if err != nil {
		t.Fatal(err)
	}
}

// Succeeds is Must for a call that also has a value: Succeeds(call())(t).
func Succeeds[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		Must(t, err)
		return value
	}
}

// Together runs subtests side by side, since they mostly wait. Each is run by timing.Run.
func Together(t *testing.T, tests map[string]func(*testing.T)) {
	var running sync.WaitGroup
	for name, test := range tests {
		running.Go(func() { timing.Run(t, name, test) })
	}
	running.Wait()
}

// Timed runs a test whose subject is a real server's timing, beside the other parallel tests.
func Timed(t *testing.T, test func(*testing.T)) {
	t.Parallel()
	timing.Run(t, "timed", test)
}

// Slow skips t under -short. A test that starts a server is skipped without it.
func Slow(t testing.TB) {
	t.Helper()
	if testing.Short() {
		t.Skip("too slow for -short")
	}
}

// Within returns a context that ends after limit.
func Within(t testing.TB, limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	t.Cleanup(cancel)
	return ctx
}

// Open returns a Locker that is closed with the test. It takes a store with no marker for a new one, without waiting.
func Open(t testing.TB, url string, options ...distlock.Option) *distlock.Locker {
	t.Helper()
	return OpenUnaware(t, url, append([]distlock.Option{KnownNew}, options...)...)
}

// OpenUnaware is Open for a process that cannot know whether the store is new or has been emptied.
func OpenUnaware(t testing.TB, url string, options ...distlock.Option) *distlock.Locker {
	t.Helper()
	locker, err := distlock.Open(t.Context(), url, options...)
	Must(t, err)
	t.Cleanup(func() { _ = locker.Close() })
	return locker
}

// KnownNew tells a Locker that its prefix is new, so that Open need not wait for objections.
var KnownNew = distlock.WithSetting(grace.KnownNew)

// InspectOnly opens a Locker as the command does for ls.
var InspectOnly = distlock.WithSetting(func(config *driver.Config) { config.InspectOnly = true })

// A Connect makes a driver in one step.
type Connect = func(context.Context, driver.Config) (driver.Driver, error)

// Through returns a Connect that makes the driver of url.
func Through(url string) Connect {
	return func(ctx context.Context, config driver.Config) (driver.Driver, error) {
		locker, err := distlock.Open(ctx, url, distlock.WithSetting(func(inner *driver.Config) { *inner = config }))
		if err != nil {
			return nil, err
		}
		return locker.Driver(), nil // an unused Locker has nothing else to close
	}
}

// Opener turns connect into what distlock.New takes. A lazy Locker assumes that it can inspect and keep results.
func Opener(connect Connect) func(driver.Config) (*driver.Connector, error) {
	return func(config driver.Config) (*driver.Connector, error) {
		return &driver.Connector{
			Guarantees: driver.Guarantees{Inspection: true, ResultBytes: 1},
			Connect:    func(ctx context.Context) (driver.Driver, error) { return connect(ctx, config) },
		}, nil
	}
}

// New is Open for a driver of the test's own.
func New(t testing.TB, connect Connect, options ...distlock.Option) *distlock.Locker {
	t.Helper()
	locker := Succeeds(distlock.New(t.Context(), Opener(connect), options...))(t)
	t.Cleanup(func() { _ = locker.Close() })
	return locker
}

// OpenLinked returns a Locker behind a proxy of its own.
func OpenLinked(t testing.TB, url string, options ...distlock.Option) (*distlock.Locker, *faultnet.Network) {
	t.Helper()
	link, err := faultnet.New()
	Must(t, err)
	t.Cleanup(link.Close)
	locker := Open(t, url, append(options, distlock.WithSetting(func(config *driver.Config) { config.Dial = link.Dial }))...)
	t.Cleanup(link.Heal)
	return locker, link
}

// OpenFails checks that Open's error mentions each of words, and not the password.
func OpenFails(t testing.TB, url string, words ...string) error {
	t.Helper()
	locker, err := distlock.Open(t.Context(), url, KnownNew)
	if err == nil {
		_ = locker.Close()
		t.Fatalf("%s was opened", url)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Errorf("%s: the error does not mention %q: %v", url, word, err)
		}
	}
	if strings.Contains(err.Error(), Secret) {
		t.Errorf("the error shows the password: %v", err)
	}
	return err
}

// UnlockAtClose unlocks as soon as Close asks, so that Close does not wait for a lease that a test has left. lease may be nil.
func UnlockAtClose(lease *distlock.Lease) *distlock.Lease {
	if lease == nil {
		return nil
	}
	context.AfterFunc(lease.Context(), func() {
		if errors.Is(context.Cause(lease.Context()), distlock.ErrClosed) {
			_ = lease.Unlock(lease.Context()) // the context has ended, so the release goes on in the background
		}
	})
	return lease
}

// Lock waits for a lock, which is unlocked at Close.
func Lock(t testing.TB, locker *distlock.Locker, name string) *distlock.Lease {
	t.Helper()
	lease, err := locker.Mutex(name).Lock(Within(t, Timeout))
	Must(t, err)
	t.Cleanup(func() {
		if errors.Is(context.Cause(lease.Context()), distlock.ErrLost) {
			_ = lease.Unlock(lease.Context()) // Close would wait for a lost lease too
		}
	})
	return UnlockAtClose(lease)
}

// Cycle locks and unlocks, and returns the token.
func Cycle(t testing.TB, locker *distlock.Locker, name string) int64 {
	t.Helper()
	lease := Succeeds(locker.Mutex(name).Lock(Within(t, Timeout)))(t)
	Must(t, lease.Unlock(t.Context()))
	return lease.Token()
}

// Refused checks that TryLock finds the lock taken.
func Refused(t testing.TB, locker *distlock.Locker, name string) {
	t.Helper()
	if _, err := locker.Mutex(name).TryLock(t.Context()); !errors.Is(err, distlock.ErrLocked) {
		t.Fatalf("TryLock of a held lock: got %v", err)
	}
}

// An Outcome is the result of a Lock in the background.
type Outcome struct {
	Lease *distlock.Lease
	Err   error
}

// Start calls Lock in the background.
func Start(ctx context.Context, locker *distlock.Locker, name string) <-chan Outcome {
	result := make(chan Outcome, 1)
	go func() {
		lease, err := locker.Mutex(name).Lock(ctx)
		result <- Outcome{UnlockAtClose(lease), err}
	}()
	return result
}

// Granted waits for a Lock in the background to succeed.
func Granted(t testing.TB, result <-chan Outcome, limit time.Duration) *distlock.Lease {
	t.Helper()
	select {
	case got := <-result:
		Must(t, got.Err)
		return got.Lease
	case <-time.After(limit):
		timing.Miss(t, "the waiter did not get the lock within %v", limit)
		return nil
	}
}

// StartAll calls Lock on that many names, all at once.
func StartAll(t testing.TB, locker *distlock.Locker, stem string, names int) (results []<-chan Outcome) {
	for i := range names {
		results = append(results, Start(t.Context(), locker, fmt.Sprint(stem, i)))
	}
	return results
}

// GrantedAll waits for them all to succeed.
func GrantedAll(t testing.TB, results []<-chan Outcome) (leases []*distlock.Lease) {
	t.Helper()
	for _, result := range results {
		leases = append(leases, Granted(t, result, Timeout))
	}
	return leases
}

// Lost waits for a lease to be lost.
func Lost(t testing.TB, lease *distlock.Lease, limit time.Duration) {
	t.Helper()
	select {
	case <-lease.Context().Done():
	case <-time.After(limit):
	}
	if cause := context.Cause(lease.Context()); !errors.Is(cause, distlock.ErrLost) {
		timing.Miss(t, "after %v the lease's cause is %v, want ErrLost", limit, cause)
	}
}

// Lasts checks that a lease stays live for a while.
func Lasts(t testing.TB, lease *distlock.Lease, span time.Duration) {
	t.Helper()
	select {
	case <-lease.Context().Done():
		timing.Miss(t, "a healthy lease ended: %v", lease.Unlock(t.Context()))
	case <-time.After(span):
	}
}

// Eventually waits for a condition.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	poll := time.NewTicker(10 * time.Millisecond)
	defer poll.Stop()
	for deadline := time.Now().Add(Timeout); !holds(); <-poll.C {
		if time.Now().After(deadline) {
			timing.Miss(t, "not within %v: %s", Timeout, what)
		}
	}
}

// Deaf is the listener of a claim that a test drives.
type Deaf struct{}

// Wake does nothing.
func (Deaf) Wake() {}

// Lost does nothing.
func (Deaf) Lost() {}

// A Log keeps what a Locker logs.
type Log struct {
	mu   sync.Mutex
	text strings.Builder
}

// Option sends a Locker's log here.
func (l *Log) Option() distlock.Option {
	return distlock.WithLogger(slog.New(slog.NewTextHandler(l, &slog.HandlerOptions{Level: slog.LevelDebug})))
}

func (l *Log) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(line)
}

// Has reports whether text was logged.
func (l *Log) Has(text string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Contains(l.text.String(), text)
}

// Contend has each Locker take the lock many times, and checks that one is inside at a time, with rising tokens.
func Contend(t testing.TB, lockers []*distlock.Locker, name string, rounds int) {
	t.Helper()
	var (
		inside, lastToken atomic.Int64
		running           sync.WaitGroup
	)
	ctx := Within(t, 2*Timeout)
	for _, locker := range lockers {
		running.Go(func() {
			for range rounds {
				err := locker.Do(ctx, name, func(ctx context.Context) error {
					defer inside.Add(-1)
					if inside.Add(1) != 1 {
						return errors.New("two holders at once")
					}
					if token, _ := distlock.TokenFrom(ctx, name); lastToken.Swap(token) >= token {
						return errors.New("a token did not rise")
					}
					time.Sleep(time.Millisecond) // work, which leaves room for an intruder
					return nil
				})
				if err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	running.Wait()
}

// Claims waits until a store has that many holders and waiters of a name under the default prefix.
func Claims(t testing.TB, count func(ctx context.Context, prefix, name string) (int, error), name string, want int) {
	t.Helper()
	Eventually(t, "the store has the expected claims", func() bool { return Succeeds(count(t.Context(), "distlock", name))(t) == want })
}

// FailsAlone locks bad in the same batch as good names, and checks that only bad fails.
func FailsAlone(t testing.TB, locker *distlock.Locker, link *faultnet.Network, bad string) {
	t.Helper()
	Cycle(t, locker, "good")
	link.Delay(100 * time.Millisecond) // the first request is in flight while the others gather
	defer link.Heal()
	var good []<-chan Outcome
	for _, name := range []string{"good-1", "good-2", "good-3", "good-4"} {
		good = append(good, Start(t.Context(), locker, name))
	}
	Eventually(t, "the first request is on its way", func() bool { return link.Pending() > 0 })
	if _, err := locker.Mutex(bad).Lock(Within(t, Timeout)); err == nil || errors.Is(err, distlock.ErrUnavailable) {
		t.Errorf("%s: %v", bad, err)
	}
	for _, result := range good {
		Must(t, Granted(t, result, Timeout).Unlock(t.Context()))
	}
}
