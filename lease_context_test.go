package distlock_test

import (
	"context"
	"testing"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
)

func TestDrainingFunctionLearnsOfALossFromItsLease(t *testing.T) {
	for _, how := range []string{"Do", "Lead", "Shutdown"} {
		simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
			ctx, stop := context.WithCancel(t.Context())
			defer stop()
			run, end := locker.Lead, stop
			switch how {
			case "Do":
				run = locker.Do
			case "Shutdown":
				end = func() { _ = locker.Shutdown(t.Context()) }
			}
			err := run(ctx, "job", func(ctx context.Context) error {
				lease, _ := distlock.LeaseFrom(ctx, "job")
				_, err := locker.Mutex("job").Lock(lease.Context())
				expect(t, err, distlock.ErrLocked) // it would wait for itself
				go end()
				<-ctx.Done()
				elapse(2 * ttl)
				must(t, lease.Context().Err())
				store.Drop("job")
				elapse(ttl / 3)
				expect(t, context.Cause(lease.Context()), distlock.ErrLost)
				return nil
			})
			expect(t, err, distlock.ErrLost)
		})
	}
}

func TestLeaseFromFindsEachEnclosingLease(t *testing.T) {
	simulate(t, func(t *testing.T, _ *simulation, locker *distlock.Locker) {
		outer := locktest.Succeeds(locker.MultiMutex([]string{"a", "b"}).Lock(t.Context()))(t)
		var inner *distlock.Lease
		must(t, locker.Do(outer.Context(), "c", func(ctx context.Context) error {
			inner, _ = distlock.LeaseFrom(ctx, "c")
			for name, want := range map[string]*distlock.Lease{"a": outer, "b": outer, "d": nil} {
				if got, found := distlock.LeaseFrom(ctx, name); got != want || found != (want != nil) {
					t.Errorf("%s: got %p, %t", name, got, found)
				}
			}
			return nil
		}))
		expect(t, context.Cause(inner.Context()), distlock.ErrUnlocked)
		must(t, outer.Unlock(t.Context()))
	})
}
