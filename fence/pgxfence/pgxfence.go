// Package pgxfence is package fence for pgx. See docs/fencing.md.
package pgxfence

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/distlock/distlock/fence/internal/guard"
)

// Check records token for name in tx, or returns fence.ErrStale if a greater
// one is recorded. An equal one passes. Call it before tx reads or writes what
// the lock guards, and roll back after any error.
//
// Until tx ends, every other check of name waits. The table comes from
// fence.PostgresSchema, and is shared with fence.CheckPostgres.
func Check(ctx context.Context, tx pgx.Tx, name string, token int64) error {
	return guard.Check(name, token, func() (newest int64, err error) {
		if tx == nil {
			return 0, guard.ErrNoTransaction
		}
		err = tx.QueryRow(ctx, guard.RecordInPostgres, []byte(name), token).Scan(&newest)
		return newest, guard.ExplainPostgres(err)
	})
}
