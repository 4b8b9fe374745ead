package pglock_test

import (
	"testing"

	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/pglock"
)

func risingTokens(t *testing.T) func(token int64) {
	var last int64
	return func(token int64) {
		t.Helper()
		if token <= last {
			t.Fatalf("token %d came after %d", token, last)
		}
		last = token
	}
}

// The sequence is moved far ahead of the clock, so that only the ceiling can
// help. Behind the pooler the Locker's connection may outlive the crash.
func TestTokensRiseWhenACrashRewindsTheSequence(t *testing.T) {
	t.Parallel()
	server := testserver.PostgresPrimary(t, "wal_writer_delay=10s")
	admin, url := testserver.PostgresPool(t, server), testserver.PostgresURL(server.Address)
	pooled := testserver.PostgresURL(testserver.PgBouncer(t, server, "transaction", 2).Address)
	locktest.Open(t, url+"&lock_delay=0s")
	exec(t, admin, "SELECT setval('distlock_tokens', 1::bigint << 55); DELETE FROM distlock_live")
	next := risingTokens(t)
	for _, url := range []string{url, pooled + "&mode=lease&lock_delay=0s"} {
		locker := locktest.Open(t, url+"&ttl=2s") // the crash loses the last release, which costs a TTL
		for range 2 {
			for range 100 {
				next(locktest.Cycle(t, locker, "job"))
			}
			server.Restart()
		}
		next(locktest.Cycle(t, locker, "job"))
	}
}

func TestTokensStayUnderTheCeilingFromRangeToRange(t *testing.T) {
	pglock.SetTokenRange(t, 16)
	server := testserver.Postgres(t)
	admin, next := testserver.PostgresPool(t, server), risingTokens(t)
	inEveryMode(t, testserver.PostgresURL(server.Address), func(t *testing.T, url string) {
		a, b := locktest.Open(t, url), locktest.Open(t, url)
		for range 12 {
			held := locktest.Lock(t, a, "job")
			waiter := locktest.Start(t.Context(), b, "job")
			locktest.Claims(t, harness.Postgres(url, admin).Claims, "job", 2)
			locktest.Must(t, held.Unlock(t.Context()))
			awaited := locktest.Granted(t, waiter, locktest.Timeout)
			for _, token := range []int64{held.Token(), awaited.Token()} {
				next(token)
				if ceiling := number(t, admin, "SELECT ceiling FROM distlock_ceiling"); token/64 > ceiling {
					t.Fatalf("sequence %d is above the ceiling %d", token/64, ceiling)
				}
			}
			locktest.Must(t, awaited.Unlock(t.Context()))
		}
	})
}

func TestDroppedTablesStrandNoLockAndAreMadeAgain(t *testing.T) {
	t.Parallel()
	server := testserver.Postgres(t)
	admin := testserver.PostgresPool(t, server)
	locker := locktest.Open(t, testserver.PostgresURL(server.Address)+"&lock_delay=0s")
	held := locktest.Lock(t, locker, "job")
	exec(t, admin, "DROP SEQUENCE distlock_tokens; DROP TABLE distlock_ceiling, distlock_live, distlock_rows")
	next := risingTokens(t)
	next(held.Token())
	next(locktest.Cycle(t, locker, "other"))
	locktest.Must(t, held.Unlock(t.Context()))
	awaitClaims(t, admin, "job", 0)
	rows := locktest.Open(t, testserver.PostgresURL(server.Address)+"&mode=row&lock_delay=0s")
	exec(t, admin, "DROP TABLE distlock_rows")
	next(locktest.Cycle(t, rows, "job"))
}

func TestTokensRiseAfterARestore(t *testing.T) {
	t.Parallel()
	server := testserver.PostgresPrimary(t)
	admin, url := testserver.PostgresPool(t, server), testserver.PostgresURL(server.Address)+"&lock_delay=0s"
	pooled := testserver.PostgresURL(testserver.PgBouncer(t, server, "transaction", 2).Address)
	const dropAll = `DROP SEQUENCE IF EXISTS distlock_tokens;
		DROP TABLE IF EXISTS distlock_ceiling, distlock_live, distlock_rows, distlock_results, distlock_leases, distlock_epoch;
		DROP SEQUENCE IF EXISTS distlock_flush; DROP PROCEDURE IF EXISTS distlock_edit_leases`
	for name, restore := range map[string]struct {
		sql, command string
		// everyLocker is set if a Locker notices although it has drawn no token since the dump.
		everyLocker bool
	}{
		"Whole":            {"", "pg_restore --clean -d postgres dump", true},
		"InOneTransaction": {dropAll, "pg_restore --single-transaction -d postgres dump", true},
		"RowsWithoutTheSequence": {dropAll,
			"pg_restore --schema-only -d postgres dump && pg_restore --data-only -t distlock_ceiling -t distlock_live -d postgres dump", true},
		"DataOnly": {"TRUNCATE distlock_ceiling, distlock_live", "pg_restore --data-only -d postgres dump", false},
	} {
		t.Run(name, func(t *testing.T) {
			// Each Locker in turn is the first to draw after a restore of the same dump.
			urls := []string{url, pooled + "&mode=row&lock_delay=0s"}
			exec(t, admin, dropAll)
			locktest.Cycle(t, locktest.Open(t, url), "job")
			runProgram(t, admin, "pg_dump --format custom --no-sync -f dump postgres")
			next := risingTokens(t)
			for i := range len(urls) + 1 {
				live, other := locktest.Open(t, urls[i%len(urls)]), locktest.Open(t, url)
				next(locktest.Cycle(t, other, "job"))
				next(locktest.Cycle(t, other, "job"))
				if !restore.everyLocker {
					next(locktest.Cycle(t, live, "job"))
				}
				exec(t, admin, restore.sql)
				runProgram(t, admin, restore.command)
				if i == len(urls) {
					live = locktest.Open(t, url)
				}
				next(locktest.Cycle(t, live, "job"))
				locktest.Must(t, live.Close())
				locktest.Must(t, other.Close())
			}
		})
	}
}

func TestNewConnectionsLeaveAHealthySequenceAlone(t *testing.T) {
	t.Parallel()
	url := testserver.PostgresURL(testserver.Postgres(t).Address)
	first := locktest.Cycle(t, locktest.Open(t, url), "job")
	if later := locktest.Cycle(t, locktest.Open(t, url+"&mode=row"), "job"); later/64-first/64 > 10 {
		t.Errorf("the sequence jumped from %d to %d", first/64, later/64)
	}
}
