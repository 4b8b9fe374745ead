package pglock

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

const setupTimeout = 10 * time.Second

// refuseStandby makes pgx go on to the next host.
func refuseStandby(ctx context.Context, conn *pgconn.PgConn) error {
	results, err := conn.Exec(ctx, `SELECT WHERE pg_is_in_recovery() OR current_setting('transaction_read_only')::bool`).ReadAll()
	if err == nil && results[0].CommandTag.RowsAffected() > 0 {
		return errStandby
	}
	return err
}

// connect returns a connection that is ready for locks. It belongs to no
// caller, so one with a short deadline still leaves it for the next.
func (s *session) connect() (_ *pgconn.PgConn, err error) {
	ctx, cancel := context.WithTimeout(s.store.life, setupTimeout)
	defer cancel()
	pool := s.store.poolConfig
	config := pool.ConnConfig.Copy()
	if pool.BeforeConnect != nil {
		if err := pool.BeforeConnect(ctx, config); err != nil {
			return nil, fmt.Errorf("BeforeConnect: %w", err)
		}
	}
	conn, err := pgx.ConnectConfig(ctx, config)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = conn.Close(ctx)
		}
	}()
	if pool.AfterConnect != nil {
		if err := pool.AfterConnect(ctx, conn); err != nil {
			return nil, fmt.Errorf("AfterConnect: %w", err)
		}
	}
	if s.purpose != forNotes {
		if err := s.setUp(ctx, conn); err != nil {
			return nil, err
		}
	}
	return conn.PgConn(), conn.PgConn().SyncConn(ctx)
}

func (s *session) setUp(ctx context.Context, conn *pgx.Conn) error {
	var (
		backend            uint32
		version            int
		standby, hasTables bool
	)
	err := conn.QueryRow(ctx, `SELECT pg_backend_pid(), current_setting('server_version_num')::int, pg_is_in_recovery(),
		num_nulls(to_regclass('distlock_tokens'), to_regclass('distlock_ceiling'), to_regclass('distlock_live'), to_regclass('distlock_rows'),
			to_regclass('distlock_results'), to_regclass('distlock_notes')) = 0`,
		pgx.QueryExecModeSimpleProtocol).Scan(&backend, &version, &standby, &hasTables)
	s.pooled = backend != conn.PgConn().PID()
	switch {
	case err != nil:
		return err
	case standby:
		return errStandby
	case s.pooled && !s.store.rowLocks && !s.store.sessionPooler:
		return errPooler
	case !hasTables:
		if err := oneAtATime(ctx, conn, schemaSQL); err != nil {
			return err
		}
	}
	if !s.store.reviewed.Swap(true) {
		if err := s.store.review(ctx, conn, s.pooled); err != nil {
			return err
		}
	}
	if s.ceiling, err = reserveTokens(ctx, conn); err != nil {
		return err
	}
	if script := s.configure(version); script != "" {
		if s.purpose == forSharing {
			script += fmt.Sprintf("; SELECT pg_advisory_lock_shared(%s, %d)", markClass, s.mark)
		}
		if _, err := conn.PgConn().Exec(ctx, script).ReadAll(); err != nil {
			return err
		}
	}
	if s.prepared = !s.pooled; !s.prepared {
		return nil
	}
	statements := advisoryStatements
	if s.purpose == forSharing {
		statements = sharedStatements
	} else if s.store.rowLocks {
		statements = rowStatements
	}
	pipeline := conn.PgConn().StartPipeline(ctx)
	for _, st := range statements {
		pipeline.SendPrepare(st.name, st.sql, nil)
	}
	return cmp.Or(pipeline.Sync(), pipeline.Close())
}

// configure chooses the session's preamble, and returns what to run once.
func (s *session) configure(version int) string {
	ttl := s.store.config.TTL
	// distlock_rows looks empty to the planner, however many dead rows it has.
	byIndex := []string{"enable_seqscan=off", "jit=off"}
	switch {
	case s.store.rowLocks && s.pooled:
		s.preamble = []statement{leaseSettings(ttl, version, true, byIndex...), readCeiling}
		return ""
	case s.store.rowLocks:
		return leaseSettings(ttl, version, false, byIndex...).sql
	case s.pooled:
		// Even if the pooler is not what it was said to be, no two clients lock on one backend.
		mark := rand.Text()
		s.preamble = []statement{backendGuard(mark)}
		return backendGuard("").sql + ";" + leaseSettings(ttl, version, false, "distlock.session="+mark).sql
	}
	// The ceiling makes tokens safe, so drawing one need not wait for the disk.
	return leaseSettings(ttl, version, false, "synchronous_commit=off").sql
}
