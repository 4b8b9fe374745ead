package harness

import (
	"context"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/distlock/distlock/conformance"
)

// postgresKey is the advisory key of the name $2 under the prefix $1.
const postgresKey = `('x' || left(encode(sha256(convert_to($1::text || ':' || $2::text, 'UTF8')), 'hex'), 16))::bit(64)::bigint`

// Postgres opens url, and looks into the server through pool.
func Postgres(url string, pool *pgxpool.Pool) conformance.Harness {
	const companions = ` FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 1 AND (classid::bigint << 32 | objid::bigint) = ` + postgresKey
	return sqlServer{
		record: func(ctx context.Context, prefix, name string) (value []byte, locked bool, err error) {
			err = pool.QueryRow(ctx, `SELECT (SELECT value FROM distlock_leases WHERE key = $3), EXISTS (SELECT`+companions+`)`,
				prefix, name, recordKey(prefix, name)).Scan(&value, &locked)
			return value, locked, err
		},
		count: func(ctx context.Context, prefix string) (stored int, err error) {
			// A connection keeps its mark, which is the pair that starts with 1668246896.
			err = pool.QueryRow(ctx, `SELECT (SELECT count(*) FROM distlock_leases WHERE position($2::bytea || '/' IN key) = 1)
				+ (SELECT count(*) FROM distlock_results WHERE prefix = $2) + (SELECT count(*) FROM distlock_rows)
				+ (SELECT count(*) FROM pg_locks JOIN pg_stat_activity USING (pid)
					WHERE locktype = 'advisory' AND (classid, objsubid) <> (1668246896, 2) AND application_name = 'distlock:' || $1)`,
				prefix, []byte(prefix)).Scan(&stored)
			return stored, err
		},
		forget: func(ctx context.Context, prefix string) error {
			_, err := pool.Exec(ctx, `DELETE FROM distlock_leases WHERE position($1::bytea || '/' IN key) = 1 OR key = $1::bytea || '#marker'`, []byte(prefix))
			return err
		},
		delete: func(ctx context.Context, prefix, name string) (int64, error) {
			result, err := pool.Exec(ctx, `DELETE FROM distlock_leases WHERE key = $1`, recordKey(prefix, name))
			if err == nil {
				_, err = pool.Exec(ctx, `SELECT pg_terminate_backend(pid, 5000)`+companions, prefix, name)
			}
			return result.RowsAffected(), err
		},
	}.harness(url)
}
