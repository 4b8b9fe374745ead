package pglock

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/sqlstore"
)

const (
	// A crash and a promotion empty distlock_epoch, which is unlogged. A dump has its row, but a restore gives the table another OID.
	beginEpoch = `INSERT INTO distlock_epoch VALUES (1, gen_random_uuid()) ON CONFLICT DO NOTHING`
	// evidence takes the marker's key. The procedure in leases.sql reads the same.
	evidence = `coalesce((SELECT epoch || ':' || tableoid FROM distlock_epoch), ''),
		coalesce((SELECT value FROM distlock_leases WHERE key = $1::bytea), ''), coalesce(pg_sequence_last_value('distlock_tokens'), 0), clock_timestamp()`
	swapMarker = `INSERT INTO distlock_leases AS marker SELECT $1::bytea, 0, $3::bytea FROM set_config('synchronous_commit', 'on', true)
		WHERE $2::bytea = '' OR EXISTS (SELECT FROM distlock_leases WHERE key = $1::bytea)
		ON CONFLICT (key) DO UPDATE SET value = excluded.value WHERE marker.value = $2::bytea`
)

func (s *store) Swap(ctx context.Context, _, old, next string) (found driver.Evidence, err error) {
	key := []byte(sqlstore.MarkerKey(s.config))
	err = s.use(ctx, true, func(conn *pgx.Conn) (err error) {
		if old != next {
			_, err = conn.Exec(ctx, swapMarker, key, []byte(old), []byte(next))
		}
		for err == nil {
			if found, err = first(query(ctx, conn, scanEvidence, `SELECT `+evidence, key)); err != nil || found.Epoch != "" {
				break
			}
			_, err = conn.Exec(ctx, beginEpoch)
		}
		return err
	})
	return found, err
}

func scanEvidence(row pgx.CollectableRow) (found driver.Evidence, err error) {
	var marker []byte
	err = row.Scan(&found.Epoch, &marker, &found.Position, &found.Now)
	found.Marker = string(marker)
	return found, err
}

// Continues is false, because a crash may have lost the commits that did not wait for the disk.
func (*store) Continues(_, _ string) bool { return false }
