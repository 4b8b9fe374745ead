package pglock_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/pglock"
)

// expectGracePeriod checks that a new Locker, which has never seen the store, is granted nothing.
func expectGracePeriod(t *testing.T, url string, admin *pgxpool.Pool) {
	t.Helper()
	locker := locktest.OpenUnaware(t, url)
	locktest.Must(t, locker.Ping(t.Context()))
	_, plain := locker.Mutex("free").TryLock(t.Context())
	inTx := pgx.BeginFunc(t.Context(), admin, func(tx pgx.Tx) error { return pglock.TryLockTx(t.Context(), locker, tx, "free") })
	for _, err := range []error{plain, inTx} {
		if !errors.Is(err, distlock.ErrUnavailable) || !strings.Contains(err.Error(), "grace period") {
			t.Errorf("got %v, want a grace period", err)
		}
	}
}

func TestStandbyThatLacksTheHoldIsPromoted(t *testing.T) {
	t.Parallel()
	tests := map[string]func(*testing.T){}
	for _, mode := range []string{"advisory", "lease"} {
		tests[mode] = func(t *testing.T) {
			primary := testserver.PostgresPrimary(t)
			url := testserver.PostgresURL(primary.Address) + "&ttl=6s&mode=" + mode
			locktest.Cycle(t, locktest.Open(t, url), "earlier")
			standby, admin := testserver.PostgresStandby(t, primary), testserver.PostgresPool(t, primary)
			exec(t, admin, "ALTER SYSTEM SET synchronous_standby_names = ''")
			exec(t, admin, "SELECT pg_reload_conf()")
			standby.Kill()
			promoted := testserver.PostgresPool(t, standby)
			locktest.ToldFirst(t, url, func() {
				primary.Kill()
				standby.Start()
				standby.AwaitReady()
				testserver.PromotePostgres(t, standby)
				shows(t, promoted, "SELECT count(*)::text FROM distlock_leases WHERE key = 'distlock/lock/job'", "0")
			}, func(ctx context.Context) error {
				other := locktest.OpenUnaware(t, testserver.PostgresURL(standby.Address)+"&ttl=6s&mode="+mode)
				return eitherWay(ctx, other, promoted)
			})
		}
	}
	locktest.Together(t, tests)
}

func TestGracePeriodFollowsOnlyALoss(t *testing.T) {
	t.Parallel()
	server := testserver.Postgres(t)
	admin := testserver.PostgresPool(t, server)
	use := func(prefix string) string {
		url := testserver.PostgresURL(server.Address) + "&prefix=" + prefix
		locker := locktest.Open(t, url)
		locktest.Cycle(t, locker, "job")
		locktest.Must(t, locker.Close())
		return url
	}
	url := use("clean")
	_, _ = admin.Exec(t.Context(), "COPY (SELECT WHERE false) TO PROGRAM 'kill -INT $(head -1 postmaster.pid)'") // the server ends this connection
	locktest.Eventually(t, "it has shut down", func() bool { return strings.Contains(server.Log(), "database system is shut down") })
	server.Restart()
	admin.Reset()
	locktest.UnlockAtClose(locktest.Succeeds(locktest.OpenUnaware(t, url).Mutex("job").TryLock(t.Context()))(t))

	url = use("restored")
	runProgram(t, admin, "pg_dump --format custom --no-sync -f dump postgres && pg_restore --clean -d postgres dump")
	expectGracePeriod(t, url, admin)

	url = use("crashed")
	server.Restart()
	admin.Reset()
	expectGracePeriod(t, url, admin)
	locktest.UnlockAtClose(locktest.Succeeds(locktest.OpenUnaware(t, url+"&lock_delay=0s").Mutex("free").TryLock(t.Context()))(t))
}

func TestGrantIsDurableWithoutAGracePeriod(t *testing.T) {
	t.Parallel()
	server := testserver.Postgres(t, "wal_writer_delay=10s")
	url := testserver.PostgresURL(server.Address) + "&lock_delay=0s"
	locktest.ToldFirst(t, url, server.Restart, func(ctx context.Context) error {
		return eitherWay(ctx, locktest.Open(t, url), testserver.PostgresPool(t, server))
	})
}
