package pglock

import (
	"fmt"
	"strings"
	"time"
)

// A statement's only results are whole numbers. One with a name is prepared
// once on each direct connection.
type statement struct{ name, sql string }

const liveCeiling = `coalesce((SELECT ceiling FROM distlock_live WHERE id = 1), 0)`

var (
	// ping restarts the server's idle timer.
	ping = statement{"distlock_ping", `-- ping`}

	// takeAndRelease gives one number for each key: its token or 0 for a take, 1 or 0 for a release.
	takeAndRelease = statement{"distlock_batch", `SELECT CASE
		WHEN NOT take THEN pg_advisory_unlock(key)::int
		WHEN pg_try_advisory_lock(key) THEN nextval('distlock_tokens')
		ELSE 0 END FROM unnest($1::bigint[], $2::bool[]) AS request(key, take)`}
	// releaseKeys needs no table and no right, so nothing keeps a lock from being released.
	releaseKeys = statement{"distlock_release", `SELECT pg_advisory_unlock(key)::int FROM unnest($1::bigint[]) AS key`}
	// These two are the same for a batch of one, and take the server less time.
	takeKey    = statement{"distlock_take_one", `SELECT CASE WHEN pg_try_advisory_lock($1::bigint) THEN nextval('distlock_tokens') ELSE 0 END`}
	releaseKey = statement{"distlock_release_one", `SELECT pg_advisory_unlock($1::bigint)::int`}

	awaitKey  = statement{"distlock_await", `SELECT pg_advisory_lock($1::bigint)`}
	drawToken = statement{"distlock_token", `SELECT nextval('distlock_tokens')`}
	unlockAll = statement{"distlock_unlock", `SELECT pg_advisory_unlock_all()`}

	// In row mode a transaction's advisory lock is the queue, because a row's own
	// is not fair. The row is inserted only for the length of the transaction.
	begin          = statement{"distlock_begin", `BEGIN ISOLATION LEVEL READ COMMITTED`}
	rollback       = statement{"distlock_rollback", `ROLLBACK`}
	awaitKeyForRow = statement{"distlock_await_row", `SELECT pg_advisory_xact_lock($1::bigint)`}
	insertRow      = statement{"distlock_insert", `INSERT INTO distlock_rows
		SELECT $1::bigint WHERE pg_try_advisory_xact_lock($1::bigint) ON CONFLICT DO NOTHING`}
	takeRow  = statement{"distlock_take_row", lockRow(`SKIP LOCKED`)}
	awaitRow = statement{"distlock_lock_row", lockRow(``)}
	// Through a pooler a connection outlives a crash, so it reads the ceiling again before each token.
	readCeiling = statement{sql: `SELECT ` + liveCeiling}

	advisoryStatements = []statement{ping, takeAndRelease, releaseKeys, takeKey, releaseKey, awaitKey, drawToken, unlockAll}
	rowStatements      = []statement{ping, begin, rollback, awaitKeyForRow, insertRow, takeRow, awaitRow}
)

// lockRow gives a token or nothing.
func lockRow(ifLocked string) string {
	return `SELECT nextval('distlock_tokens') FROM (SELECT FROM distlock_rows
		WHERE key = $1::bigint AND pg_try_advisory_xact_lock($1::bigint) FOR UPDATE ` + ifLocked + `) AS held`
}

// leaseSettings makes the server end a session that is silent for just over a TTL, and
// never sooner, whatever the role's own settings are.
func leaseSettings(ttl time.Duration, serverVersion int, local bool, values ...string) statement {
	// Frozen waiters must all have timed out when the first of them is ended, or each would cost a TTL.
	millis := (ttl + 250*time.Millisecond).Milliseconds()
	values = append(values, "statement_timeout=0",
		fmt.Sprint("lock_timeout=", ttl.Milliseconds()),
		fmt.Sprint("idle_session_timeout=", millis),
		fmt.Sprint("idle_in_transaction_session_timeout=", millis),
		// The idle timers do not run while a request has arrived only in part.
		fmt.Sprint("tcp_keepalives_idle=", millis/4000+1),
		fmt.Sprint("tcp_keepalives_interval=", millis/4000+1),
		"tcp_keepalives_count=4",
		fmt.Sprint("tcp_user_timeout=", millis))
	if serverVersion >= 170000 {
		values = append(values, "transaction_timeout=0")
	}
	calls := make([]string, len(values))
	for i, pair := range values {
		name, value, _ := strings.Cut(pair, "=")
		calls[i] = fmt.Sprintf("set_config('%s', '%s', %t)", name, value, local)
	}
	return statement{sql: "SELECT WHERE concat(" + strings.Join(calls, ", ") + ") = ''"}
}

// backendGuard fails, by dividing by zero, on a backend that does not bear this mark.
func backendGuard(mark string) statement {
	return statement{sql: `SELECT WHERE 1 / (coalesce(current_setting('distlock.session', true), '') = '` + mark + `')::int = 0`}
}
