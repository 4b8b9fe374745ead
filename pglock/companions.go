package pglock

import (
	"context"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/sqlstore"
)

// Advisory locks on pairs of numbers never conflict with those on keys. These pairs are a stored format.
const (
	// markClass spells "comp". A backend with such a pair locks keys only for claims that have an entry.
	markClass = "1668246896"
	// A permit shares two pairs that belong to its key. They keep out the readers and permits of the second release.
	permitPair = `({key} >> 32)::int # 1885696621, ({key} << 32 >> 32)::int`
	gatePair   = `({key} >> 32)::int # 1734440037, ({key} << 32 >> 32)::int`

	// foreignLocks selects from the advisory locks of the backends that have no mark.
	foreignLocks = ` FROM (SELECT *, CASE WHEN objsubid = 1 THEN classid::bigint << 32 | objid::bigint END AS key,
			bool_or(classid = ` + markClass + ` AND objsubid = 2) OVER (PARTITION BY pid) AS marked
		FROM pg_locks WHERE locktype = 'advisory' AND database = (SELECT oid FROM pg_database WHERE datname = current_database())) AS locks`
	noForeign = `NOT EXISTS (SELECT` + foreignLocks + ` WHERE NOT marked AND `

	awaitKey = `SET LOCAL lock_timeout = %d; DO $$ BEGIN PERFORM pg_advisory_xact_lock{shared}({key});
		EXCEPTION WHEN lock_not_available OR deadlock_detected THEN END $$;`
	// The row is inserted only for the length of the transaction.
	insertRow = `INSERT INTO distlock_rows SELECT {key} WHERE pg_try_advisory_xact_lock({key}) ON CONFLICT DO NOTHING;`
	fromRow   = `SELECT FROM distlock_rows WHERE key = {key}`
)

// script returns the statements for companion locks. If there are
// attempts, the last yields a row with their results and the sequence.
func (s *store) script(releases []sqlstore.Lock, attempts []sqlstore.Attempt) string {
	var (
		script           string
		unlocks, columns []string
	)
	for _, lock := range releases {
		unlocks = append(unlocks, fill(strings.Join(calls("pg_advisory_unlock", lock), ", "), lock))
	}
	if s.Rows && len(releases) > 0 {
		script = `ROLLBACK;`
	} else if len(releases) > 0 {
		script = `SELECT ` + strings.Join(unlocks, ", ") + `;`
	}
	if len(attempts) == 0 {
		return script
	}
	for _, a := range attempts {
		before, taken := s.take(a)
		script, columns = script+fill(before, a.Lock), append(columns, fill(taken, a.Lock))
	}
	return script + `SELECT ` + strings.Join(columns, ", ") + `, pg_sequence_last_value('distlock_tokens');`
}

// take returns the statements that prepare an attempt, and then its condition. A lock with several
// parts first takes them for the transaction, which gives them back by itself if one is busy.
func (s *store) take(a sqlstore.Attempt) (before, taken string) {
	if s.Rows {
		before = `BEGIN ISOLATION LEVEL READ COMMITTED;` + s.timeouts(true) +
			`SELECT WHERE NOT pg_try_advisory_xact_lock_shared(` + markClass + `, 0);`
	}
	if a.Wait > 0 {
		before += fmt.Sprintf(awaitKey, a.Wait.Milliseconds())
	}
	if !a.Shared && !s.Rows {
		return before, `pg_try_advisory_lock({key})`
	}
	conditions := calls("pg_try_advisory_xact_lock", a.Lock)
	if a.Permits > 0 {
		conditions = append(conditions, noForeign+`key = {key} AND granted)`)
	} else if a.Shared {
		conditions = append(conditions,
			noForeign+`objsubid = 2 AND mode = 'ShareLock' AND (classid::int, objid::int) = (`+permitPair+`))`)
	}
	switch {
	case s.Rows && a.Shared:
		conditions = append(conditions, `(NOT EXISTS (`+fromRow+`) OR EXISTS (`+fromRow+` FOR SHARE SKIP LOCKED))`)
	case s.Rows:
		before, conditions = before+insertRow, append(conditions, `EXISTS (`+fromRow+` FOR UPDATE SKIP LOCKED)`)
	case a.Joins: // a backend that has a lock gets it again ahead of the queue
		conditions = append(conditions, noForeign+`key = {key} AND NOT granted)`)
	default:
		conditions = append(conditions, `concat(`+strings.Join(calls("pg_advisory_lock", a.Lock), ", ")+`) = ''`)
	}
	return before, `CASE WHEN NOT ` + strings.Join(conditions, ` THEN false WHEN NOT `) + ` THEN false ELSE true END`
}

// calls applies one of the functions for advisory locks to everything that the lock consists of.
func calls(function string, lock sqlstore.Lock) []string {
	function += "{shared}("
	if lock.Permits > 0 {
		return []string{function + gatePair + ")", function + permitPair + ")", function + "{key})"}
	}
	return []string{function + "{key})"}
}

func fill(script string, lock sqlstore.Lock) string {
	suffix := ""
	if lock.Shared {
		suffix = "_shared"
	}
	return strings.ReplaceAll(strings.ReplaceAll(script, "{key}", "'"+lock.Key+"'::bigint"), "{shared}", suffix)
}

func (s *store) Foreign(ctx context.Context, keys []string) (map[string][]driver.Claimant, error) {
	found := map[string][]driver.Claimant{}
	_, err := collect(ctx, s, false, func(row pgx.CollectableRow) (key string, err error) {
		var c driver.Claimant
		err = row.Scan(&key, &c.Held, &c.Shared, &c.ID, &c.Owner.Label, &c.Owner.Host)
		found[key] = append(found[key], c)
		return key, err
	}, `SELECT key::text, granted, mode = 'ShareLock',
			coalesce('run SELECT pg_terminate_backend(' || pid || ')', 'end its transaction, which is in pg_prepared_xacts'),
			concat_ws(' ', nullif(application_name, ''), '(backend ' || pid || ')'), coalesce(client_hostname, host(client_addr), '')`+
		foreignLocks+` LEFT JOIN pg_stat_activity USING (pid) WHERE NOT marked AND key = ANY($1::text[]::bigint[]) ORDER BY waitstart, pid`, keys)
	return found, err
}
