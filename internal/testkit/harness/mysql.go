package harness

import (
	"context"
	"database/sql"
	"fmt"
	"time"

	"github.com/distlock/distlock/conformance"
)

// MySQL opens url, and looks into the server through db, which uses the same database.
func MySQL(url string, db *sql.DB) conformance.Harness {
	// holder is the connection that has the companion lock, or 0.
	find := func(ctx context.Context, prefix, name string) (value []byte, holder int, err error) {
		err = db.QueryRowContext(ctx, `SELECT (SELECT value FROM distlock_leases WHERE lock_key = ?),
			COALESCE(IS_USED_LOCK(SHA2(CONCAT_WS(0x00, 'lock', DATABASE(), ?, ?), 256)), 0)`, recordKey(prefix, name), prefix, name).Scan(&value, &holder)
		return value, holder, err
	}
	return sqlServer{
		record: func(ctx context.Context, prefix, name string) ([]byte, bool, error) {
			value, holder, err := find(ctx, prefix, name)
			return value, holder != 0, err
		},
		count: func(ctx context.Context, prefix string) (stored int, err error) {
			err = db.QueryRowContext(ctx, `SELECT COUNT(*) + (SELECT COUNT(*) FROM distlock_results WHERE prefix = ?) + (SELECT COUNT(*) FROM distlock_rows)
				FROM distlock_leases WHERE INSTR(lock_key, ?) = 1`, prefix, prefix+"/").Scan(&stored)
			return stored, err
		},
		forget: func(ctx context.Context, prefix string) error {
			_, err := db.ExecContext(ctx, `DELETE FROM distlock_leases WHERE lock_key LIKE ? OR lock_key = ?`, prefix+"/%", prefix+"#marker")
			return err
		},
		delete: func(ctx context.Context, prefix, name string) (int64, error) {
			result, err := db.ExecContext(ctx, `DELETE FROM distlock_leases WHERE lock_key = ?`, recordKey(prefix, name))
			if err != nil {
				return 0, err
			}
			_, holder, err := find(ctx, prefix, name)
			if err == nil && holder != 0 {
				_, err = db.ExecContext(ctx, fmt.Sprint("KILL ", holder))
			}
			for current := holder; err == nil && current != 0 && current == holder; time.Sleep(time.Millisecond) { // KILL does not wait
				_, current, err = find(ctx, prefix, name)
			}
			if err != nil {
				return 0, err
			}
			return result.RowsAffected()
		},
	}.harness(url)
}
