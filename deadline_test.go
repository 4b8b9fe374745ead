package distlock_test

import (
	"context"
	"fmt"
	"iter"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/once"
)

// A lateContext ends a little after the deadline that it states, as any does on a busy machine.
type lateContext struct{ context.Context }

func (c lateContext) Deadline() (time.Time, bool) {
	deadline, limited := c.Context.Deadline()
	return deadline.Add(-time.Millisecond), limited
}

// A silentStore fails each call as a socket does, by the deadline alone.
type silentStore struct {
	driver.Driver
	driver.Inspector
	driver.Results
}

func timeOut(ctx context.Context) error {
	deadline, _ := ctx.Deadline()
	time.Sleep(time.Until(deadline))
	return fmt.Errorf("%w: %w", driver.ErrUnavailable, os.ErrDeadlineExceeded)
}

func (s silentStore) Info() driver.Info {
	return driver.Info{TTL: ttl, Inspector: s, Results: s, Guarantees: driver.Guarantees{Inspection: true, ResultBytes: 1}}
}

func (s silentStore) NewClaim(driver.Request) (driver.Claim, error) { return s, nil }
func (silentStore) Release(context.Context) error                   { return nil }
func (silentStore) Close(context.Context) error                     { return nil }
func (silentStore) Sweep(context.Context) (time.Duration, error)    { return 0, nil }
func (silentStore) Load(ctx context.Context, _ string) (driver.Result, error) {
	return driver.Result{}, timeOut(ctx)
}

func (silentStore) Try(ctx context.Context, _ bool) (driver.Status, error) {
	return driver.Status{}, timeOut(ctx)
}

func (silentStore) Inspect(ctx context.Context, _ string) ([]driver.Claimant, error) {
	return nil, timeOut(ctx)
}

func (silentStore) List(ctx context.Context, _ string) iter.Seq2[driver.Line, error] {
	return func(yield func(driver.Line, error) bool) { yield(driver.Line{}, timeOut(ctx)) }
}

func TestSocketThatTimesOutBeforeTheContextGivesBothCauses(t *testing.T) {
	for name, call := range map[string]func(context.Context, *distlock.Locker) error{
		"Open": func(ctx context.Context, _ *distlock.Locker) error {
			_, err := distlock.New(ctx, locktest.Opener(func(ctx context.Context, _ driver.Config) (driver.Driver, error) { return nil, timeOut(ctx) }))
			return err
		},
		"Lock": func(ctx context.Context, locker *distlock.Locker) error {
			_, err := locker.Mutex("job").Lock(ctx)
			return err
		},
		"Inspect": func(ctx context.Context, locker *distlock.Locker) error {
			_, err := locker.Inspect(ctx, "job")
			return err
		},
		"List": func(ctx context.Context, locker *distlock.Locker) (err error) {
			for _, err = range locker.List(ctx, "") {
			}
			return err
		},
		"once": func(ctx context.Context, locker *distlock.Locker) error {
			_, err := once.Do(ctx, locker, "job", time.Hour, func(context.Context) ([]byte, error) { return nil, nil })
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				locker := locktest.Succeeds(distlock.New(t.Context(), locktest.Opener(func(context.Context, driver.Config) (driver.Driver, error) {
					return silentStore{}, nil
				})))(t)
				defer func() { locktest.Must(t, locker.Close()) }()
				ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
				defer cancel()
				err := call(lateContext{ctx}, locker)
				expect(t, err, context.DeadlineExceeded)
				expect(t, err, distlock.ErrUnavailable)
			})
		})
	}
}
