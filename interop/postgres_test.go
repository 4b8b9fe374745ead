package interop

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/pglock"
)

func TestPostgres(t *testing.T) {
	t.Parallel()
	url := testserver.PostgresURL(testserver.Postgres(t).Address)
	psql := program("SELECT pg_advisory_lock(42);\n\\echo held\n", "psql", "-qAtX", "-v", "ON_ERROR_STOP=1", url)
	keys := pglock.WithKeys(func(name string) (int64, error) {
		if name == "nightly-report" {
			return 42, nil
		}
		return 0, fmt.Errorf("%q has no key", name)
	})
	for _, mode := range []string{"advisory", "row"} {
		t.Run(mode+"-WithKeys", func(t *testing.T) {
			excludeEachOther(t, psql, locktest.Open(t, url+"&mode="+mode, keys), "nightly-report")
		})
		t.Run(mode+"-number", func(t *testing.T) { excludeEachOther(t, psql, locktest.Open(t, url+"&prefix=&mode="+mode), "42") })
		t.Run(mode+"-shared", func(t *testing.T) { keptOutByReadersAndPermits(t, psql, locktest.Open(t, url+"&mode="+mode, keys)) })
	}
}

func keptOutByReadersAndPermits(t *testing.T, psql oldClient, locker *distlock.Locker) {
	const name = "nightly-report"
	ctx := locktest.Within(t, 2*locktest.Timeout)
	isPsql := func(claimants []distlock.Claimant) bool {
		return len(claimants) == 1 && claimants[0].Foreign && strings.HasPrefix(claimants[0].Owner, "psql")
	}
	for _, try := range []func(context.Context) (*distlock.Lease, error){locker.RWMutex(name).TryRLock, locker.Semaphore(name, 2).TryLock} {
		lease := locktest.Succeeds(try(ctx))(t)
		var unlock func() error
		held := make(chan error, 1)
		go func() {
			var err error
			unlock, err = psql(ctx)
			held <- err
		}()
		locktest.Eventually(t, "psql waits", func() bool { return isPsql(locktest.Succeeds(locker.Inspect(ctx, name))(t).Waiters) })
		if _, err := try(ctx); !errors.Is(err, distlock.ErrLocked) || len(held) > 0 {
			t.Fatalf("while psql waits: %v", err)
		}
		locktest.Must(t, lease.Unlock(ctx))
		locktest.Must(t, <-held)
		if line := locktest.Succeeds(locker.Inspect(ctx, name))(t); !isPsql(line.Holders) {
			t.Errorf("%+v", line)
		}
		if _, err := try(ctx); !errors.Is(err, distlock.ErrLocked) {
			t.Fatalf("while psql holds: %v", err)
		}
		locktest.Must(t, unlock())
		locktest.Cycle(t, locker, name)
	}
}
