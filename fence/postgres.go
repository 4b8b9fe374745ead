package fence

import (
	"context"
	"database/sql"

	"github.com/distlock/distlock/fence/internal/guard"
)

// PostgresSchema is one statement that creates the table of tokens. Many
// processes may run it at once, and it needs no rights once the table is there.
const PostgresSchema = `DO $$ BEGIN
	IF to_regclass('distlock_fences') IS NULL THEN
		PERFORM pg_advisory_xact_lock(1684632436, 1819239275);
		CREATE TABLE IF NOT EXISTS distlock_fences (name bytea PRIMARY KEY, token bigint NOT NULL);
	END IF;
END $$`

// CheckPostgres records token for name in tx, or returns [ErrStale] if a greater
// one is recorded. An equal one passes. Call it before tx reads or writes what
// the lock guards, and roll back after any error.
//
// Until tx ends, every other check of name waits. The table comes from [PostgresSchema].
func CheckPostgres(ctx context.Context, tx *sql.Tx, name string, token int64) error {
	return guard.Check(name, token, func() (newest int64, err error) {
		if tx == nil {
			return 0, guard.ErrNoTransaction
		}
		err = tx.QueryRowContext(ctx, guard.RecordInPostgres, []byte(name), token).Scan(&newest)
		return newest, guard.ExplainPostgres(err)
	})
}
