package pglock

import (
	"context"

	"github.com/jackc/pgx/v5"
)

// review logs what weakens the guarantees on this server. Open runs it once.
func (s *store) review(ctx context.Context, conn *pgx.Conn, pooled bool) error {
	var (
		durable, replicated, otherSchema bool
		lockTable                        int
	)
	err := conn.QueryRow(ctx, `SELECT current_setting('fsync')::bool, current_setting('synchronous_standby_names') <> '',
		EXISTS (SELECT FROM pg_class WHERE relname = 'distlock_tokens' AND oid IS DISTINCT FROM to_regclass('distlock_tokens')),
		current_setting('max_locks_per_transaction')::bigint * current_setting('max_connections')::bigint`,
		pgx.QueryExecModeSimpleProtocol).Scan(&durable, &replicated, &otherSchema, &lockTable)
	if err != nil {
		return err
	}
	log := s.config.Logger
	if otherSchema {
		log.Warn("distlock: another schema has a distlock_tokens too; Lockers that share names need one search_path, or their tokens do not compare")
	}
	if !durable {
		log.Warn("distlock: the server has fsync off, so a power cut can lose results and repeat tokens; set fsync = on")
	}
	if !s.rowLocks && s.maxLocks > lockTable {
		log.Warn("distlock: this Locker may fill the server's lock table, and the server then refuses connections; raise max_locks_per_transaction, or lower max_locks",
			"max_locks", s.maxLocks, "table", lockTable)
	}
	if !replicated {
		log.Info("distlock: the server has no synchronous standby, so a failover can lose results and repeat tokens; if you fail over, set synchronous_standby_names")
	}
	switch {
	case pooled && s.rowLocks:
		log.Info("distlock: the connection goes through a pooler, where each holder and waiter keeps a server connection and results need another; size its pool for them all")
	case pooled:
		log.Info("distlock: the connection goes through a pooler, and advisory locks fail unless it stays in session mode; otherwise use mode=row")
	}
	return nil
}
