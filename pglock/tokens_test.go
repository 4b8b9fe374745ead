package pglock_test

import (
	"testing"

	"github.com/distlock/distlock/internal/locktest"
	"github.com/distlock/distlock/internal/testserver"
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
	server := testserver.LocalPostgres(t, "wal_writer_delay=10s")
	admin, url := testserver.PostgresPool(t, server), testserver.PostgresURL(server.Address)
	pooled := testserver.PostgresURL(testserver.PgBouncer(t, server, "transaction", 2).Address)
	locktest.Open(t, url)
	exec(t, admin, "SELECT setval('distlock_tokens', 1::bigint << 55); DELETE FROM distlock_live")
	next := risingTokens(t)
	for _, url := range []string{url, url + "&mode=row", pooled + "&mode=row"} {
		locker := locktest.Open(t, url)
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
	inBothModes(t, testserver.PostgresURL(server.Address), func(t *testing.T, url string) {
		a, b := locktest.Open(t, url), locktest.Open(t, url)
		for range 30 {
			held := locktest.Lock(t, a, "job")
			waiter := locktest.Start(t.Context(), b, "job")
			awaitClaims(t, admin, "job", 2)
			locktest.Must(t, held.Unlock(t.Context()))
			awaited := locktest.Granted(t, waiter, locktest.Patience)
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
	server := testserver.Postgres(t)
	admin := testserver.PostgresPool(t, server)
	locker := locktest.Open(t, testserver.PostgresURL(server.Address))
	held := locktest.Lock(t, locker, "job")
	exec(t, admin, "DROP SEQUENCE distlock_tokens; DROP TABLE distlock_ceiling, distlock_live, distlock_rows")
	next := risingTokens(t)
	next(held.Token())
	next(locktest.Cycle(t, locker, "other"))
	locktest.Must(t, held.Unlock(t.Context()))
	awaitClaims(t, admin, "job", 0)
}
