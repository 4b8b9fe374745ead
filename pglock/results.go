package pglock

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
)

// sweepPage is the most results that one transaction removes.
const sweepPage = 1000

const (
	loadResult = `SELECT token, value FROM distlock_results WHERE prefix = $1 AND key = $2 AND expires > now()`
	// The commit waits for the disk and for a synchronous standby, whatever the role's setting is.
	saveResult = `INSERT INTO distlock_results AS kept (prefix, key, token, expires, value)
		SELECT $1::bytea, $2::bytea, $3::bigint, now() + $4::bigint * interval '1 ms', $5::bytea FROM set_config('synchronous_commit', 'on', true)
		ON CONFLICT (prefix, key) DO UPDATE SET token = excluded.token, expires = excluded.expires, value = excluded.value
		WHERE kept.token <= excluded.token OR kept.expires <= now()`
	deleteResult = `DELETE FROM distlock_results USING set_config('synchronous_commit', 'on', true)
		WHERE prefix = $1 AND key = $2 AND token <= $3`
	// sweepResults yields how many results it removed, and the seconds until the next one expires.
	sweepResults = `WITH removed AS (DELETE FROM distlock_results WHERE ctid = ANY(ARRAY(
			SELECT ctid FROM distlock_results WHERE expires <= now() ORDER BY expires LIMIT $1 FOR UPDATE SKIP LOCKED)) RETURNING 1)
		SELECT count(*), coalesce((SELECT extract(epoch FROM min(expires) - now()) FROM distlock_results WHERE expires > now()), 0)::float8 FROM removed`
)

// first returns the first of rows, if there is one.
func first[T any](rows []T, err error) (row T, _ error) {
	if len(rows) > 0 {
		row = rows[0]
	}
	return row, err
}

func (s *store) Load(ctx context.Context, key string) (driver.Result, error) {
	return first(collect(ctx, s, true, func(row pgx.CollectableRow) (driver.Result, error) {
		kept := driver.Result{Key: key}
		err := row.Scan(&kept.Token, &kept.Value)
		return kept, err
	}, loadResult, []byte(s.config.Prefix), []byte(key)))
}

func (s *store) Save(ctx context.Context, kept driver.Result) error {
	_, err := collect(ctx, s, true, pgx.RowTo[bool], saveResult,
		[]byte(s.config.Prefix), []byte(kept.Key), kept.Token, format.Milliseconds(kept.Keep), kept.Value)
	return err
}

func (s *store) Delete(ctx context.Context, key string, token int64) error {
	_, err := collect(ctx, s, true, pgx.RowTo[bool], deleteResult, []byte(s.config.Prefix), []byte(key), token)
	return err
}

// Sweep covers every prefix, so one that is no longer used leaves no results behind.
func (s *store) Sweep(ctx context.Context) (time.Duration, error) {
	type outcome struct {
		Removed int
		Seconds float64
	}
	for {
		swept, err := first(collect(ctx, s, true, pgx.RowToStructByPos[outcome], sweepResults, sweepPage))
		if err != nil || swept.Removed < sweepPage {
			return time.Duration(swept.Seconds * float64(time.Second)), err
		}
	}
}
