package pglock

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/result"
)

// sweepPage is the most results that one transaction removes.
const sweepPage = 1000

const (
	loadResult = `SELECT (SELECT value FROM distlock_results WHERE prefix = $1 AND key = $2 AND expires > now())`
	// The commit waits for the disk and for a synchronous standby, whatever the role's setting is.
	saveResult = `INSERT INTO distlock_results AS kept (prefix, key, token, expires, value)
		SELECT $1::bytea, $2::bytea, $3::bigint, now() + $4::bigint * interval '1 ms', $5::bytea FROM set_config('synchronous_commit', 'on', true)
		ON CONFLICT (prefix, key) DO UPDATE SET token = excluded.token, expires = excluded.expires, value = excluded.value
		WHERE kept.token <= excluded.token OR kept.expires <= now()`
	// sweepResults gives how many it removed, and the seconds until the next one expires.
	sweepResults = `WITH removed AS (DELETE FROM distlock_results WHERE ctid = ANY(ARRAY(
			SELECT ctid FROM distlock_results WHERE expires <= now() ORDER BY expires LIMIT $1 FOR UPDATE SKIP LOCKED)) RETURNING 1)
		SELECT count(*), coalesce((SELECT extract(epoch FROM min(expires) - now()) FROM distlock_results WHERE expires > now()), 0)::float8 FROM removed`
)

func (s *store) Load(ctx context.Context, key string) ([]byte, error) {
	var value []byte
	err := s.onSide(ctx, func(conn *pgx.Conn) error {
		return conn.QueryRow(ctx, loadResult, []byte(s.config.Prefix), []byte(key)).Scan(&value)
	})
	if err != nil {
		return nil, err
	}
	return value, nil
}

func (s *store) Save(ctx context.Context, kept driver.Result) error {
	return s.onSide(ctx, func(conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, saveResult, []byte(s.config.Prefix), []byte(kept.Key), kept.Token, result.Milliseconds(kept.Keep), kept.Value)
		return err
	})
}

// Sweep covers every prefix, so one that is no longer used leaves nothing either.
func (s *store) Sweep(ctx context.Context) (time.Duration, error) {
	for {
		var (
			removed int
			seconds float64
		)
		err := s.onSide(ctx, func(conn *pgx.Conn) error {
			return conn.QueryRow(ctx, sweepResults, sweepPage).Scan(&removed, &seconds)
		})
		if err != nil || removed < sweepPage {
			return time.Duration(seconds * float64(time.Second)), err
		}
	}
}
