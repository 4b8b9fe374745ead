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

// Take first takes every lock for the transaction, which gives them back by itself if one is busy.
func (s *store) Take(a sqlstore.Attempt) string {
	var (
		script     string
		conditions []string
	)
	if s.Rows {
		script = `BEGIN ISOLATION LEVEL READ COMMITTED;` + s.timeouts(true) +
			`SELECT WHERE NOT pg_try_advisory_xact_lock_shared(` + markClass + `, 0);`
	}
	if a.Wait > 0 {
		script += fmt.Sprintf(awaitKey, a.Wait.Milliseconds())
	}
	if a.Record != "" {
		conditions = append(conditions, fmt.Sprintf(`NOT EXISTS (SELECT FROM distlock_leases WHERE key = decode('%x', 'hex')
			AND position(decode('%x', 'hex') IN value) <> position(decode('0a', 'hex') IN value))`, a.Record, a.Match))
	}
	conditions = append(conditions, calls("pg_try_advisory_xact_lock", a.Lock)...)
	if a.Permits > 0 {
		conditions = append(conditions, noForeign+`key = {key} AND granted)`)
	} else if a.Shared {
		conditions = append(conditions, noForeign+`objsubid = 2 AND mode = 'ShareLock' AND (classid::int, objid::int) = (`+permitPair+`))`)
	}
	if a.Joins { // a backend that has a lock gets it again ahead of the queue
		conditions = append(conditions, noForeign+`key = {key} AND NOT granted)`)
	}
	// The session's locks come last, so that no error can follow them.
	taken := `coalesce(pg_sequence_last_value('distlock_tokens'), 0)`
	switch {
	case s.Rows && a.Shared:
		conditions = append(conditions, `(NOT EXISTS (`+fromRow+`) OR EXISTS (`+fromRow+` FOR SHARE SKIP LOCKED))`)
	case s.Rows:
		script, conditions = script+insertRow, append(conditions, `EXISTS (`+fromRow+` FOR UPDATE SKIP LOCKED)`)
	case !a.Joins:
		taken += ` + length(concat(` + strings.Join(calls("pg_advisory_lock", a.Lock), ", ") + `))`
	}
	return fill(script+`SELECT CASE WHEN NOT `+strings.Join(conditions, ` THEN -1 WHEN NOT `)+` THEN -1 ELSE `+taken+` END;`, a.Lock)
}

func (s *store) Release(lock sqlstore.Lock) string {
	if s.Rows {
		return `ROLLBACK; SELECT 0;`
	}
	return fill(`SELECT length(concat(`+strings.Join(calls("pg_advisory_unlock", lock), ", ")+`));`, lock)
}

// calls applies one of the functions for advisory locks to everything that the lock consists of.
func calls(function string, lock sqlstore.Lock) []string {
	if function += "{shared}("; lock.Permits > 0 {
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
