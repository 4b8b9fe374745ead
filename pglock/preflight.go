package pglock

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/distlock/distlock/internal/format"
)

// serverStart is the SQL for a number that tells one run of one server from any other.
const serverStart = `(extract(epoch FROM pg_postmaster_start_time()) * 1000000)::bigint`

// A serverInfo is what one connection found when it was made.
type serverInfo struct {
	start     int64 // see serverStart
	pooled    bool  // the connection goes through a pooler
	hasTables bool
	hasLeases bool // the objects of leases.sql exist
}

// refuseStandby fails on a server that cannot keep locks, which makes pgx try the next host.
func refuseStandby(ctx context.Context, conn *pgconn.PgConn) error {
	if conn.ParameterStatus("crdb_version") != "" {
		return errCockroach
	}
	results, err := conn.Exec(ctx, `SELECT WHERE pg_is_in_recovery() OR current_setting('transaction_read_only')::bool`).ReadAll()
	if err == nil && results[0].CommandTag.RowsAffected() > 0 {
		return errStandby
	}
	return err
}

// preflight checks a new connection. Its server becomes the current one, and the
// Locker's connections to any other are closed before their next request.
func (s *store) preflight(ctx context.Context, conn *pgx.Conn) (server serverInfo, err error) {
	var backend uint32
	err = conn.QueryRow(ctx, `SELECT pg_backend_pid(), `+serverStart+`,
		num_nulls(to_regclass('distlock_tokens'), to_regclass('distlock_ceiling'), to_regclass('distlock_live'), to_regclass('distlock_rows'),
			to_regclass('distlock_results')) = 0,
		num_nulls(to_regclass('distlock_leases'), to_regclass('distlock_epoch'), to_regclass('distlock_flush'), to_regproc('distlock_edit_leases')) = 0`,
	).Scan(&backend, &server.start, &server.hasTables, &server.hasLeases)
	server.pooled = backend != conn.PgConn().PID()
	switch {
	case err != nil:
		return server, err
	case server.pooled && s.advisory() && !s.sessionPooler:
		return server, errPooler
	case !s.hasLeft(server):
		return server, nil
	}
	if _, err := conn.PgConn().Exec(ctx, requireOneSet).ReadAll(); err != nil {
		return server, err
	}
	s.currentServer.Store(server.start)
	return server, s.logWeaknesses(ctx, conn, server)
}

// leave makes the Locker close all its connections to a server that can no longer serve.
func (s *store) leave(server serverInfo) { s.currentServer.CompareAndSwap(server.start, 0) }

func (s *store) hasLeft(server serverInfo) bool { return s.currentServer.Load() != server.start }

// logWeaknesses logs what weakens the guarantees on this server.
func (s *store) logWeaknesses(ctx context.Context, conn *pgx.Conn, server serverInfo) error {
	var (
		durable, replicated bool
		lockTable           int
	)
	err := conn.QueryRow(ctx, `SELECT current_setting('fsync')::bool, current_setting('synchronous_standby_names') <> '',
		current_setting('max_locks_per_transaction')::bigint * current_setting('max_connections')::bigint`,
	).Scan(&durable, &replicated, &lockTable)
	if err != nil {
		return err
	}
	log := s.config.Logger
	if !durable {
		log.Warn("distlock: the server has fsync off, so a power cut can lose results and repeat tokens; set fsync = on")
	}
	if s.advisory() && s.MaxLocks > lockTable {
		log.Warn("distlock: this Locker may fill the server's lock table, and the server then refuses connections; raise max_locks_per_transaction, or lower max_locks",
			"max_locks", s.MaxLocks, "table", lockTable)
	}
	if !replicated {
		log.Info("distlock: the server has no synchronous standby, so a failover can lose results; if you fail over, set synchronous_standby_names")
	}
	switch {
	case server.pooled && s.Rows:
		log.Info("distlock: the connection goes through a pooler, where each holder keeps a server connection and renewals need another; size its pool for them all, or use mode=lease")
	case server.pooled && s.advisory():
		log.Info("distlock: the connection goes through a pooler, and advisory locks fail unless it stays in session mode; otherwise use " + poolerModes)
	}
	return nil
}

// pinConfig overrides the parts of the user's configuration that the Locker depends on.
func (s *store) pinConfig(client *pgx.ConnConfig) {
	client.DialFunc, client.Tracer, client.OnNotification, client.OnNotice = s.dial, nil, nil, noteCancelledCommit
	client.DefaultQueryExecMode = pgx.QueryExecModeExec // prepares nothing, so it passes a transaction pooler
	// The call that edits records chooses its own mode, which needs a cache.
	client.StatementCacheCapacity, client.DescriptionCacheCapacity = 1, 1
	if client.ConnectTimeout == 0 {
		client.ConnectTimeout = max(s.config.Timeout, 3*time.Second) // for each host
	}
	usersCheck := client.ValidateConnect
	client.ValidateConnect = func(ctx context.Context, conn *pgconn.PgConn) error {
		if err := refuseStandby(ctx, conn); err != nil || usersCheck == nil {
			return err
		}
		return usersCheck(ctx, conn)
	}
	client.RuntimeParams["client_encoding"] = "UTF8"
	client.RuntimeParams["application_name"] = cmp.Or(client.RuntimeParams["application_name"], "distlock:"+format.Escape(s.config.Prefix))
}

// connecting marks the context under which the Locker connects.
type connecting struct{}

// dial refuses to carry the cancel request that pgx sends for an interrupted query, so the query runs to
// its end. PgBouncer 1.18 exits if the sender of a cancel request hangs up, as an interrupted program soon does.
func (s *store) dial(ctx context.Context, network, address string) (net.Conn, error) {
	if ctx.Value(connecting{}) == nil {
		return nil, errors.ErrUnsupported
	}
	conn, err := s.conns.Dial(ctx, network, address)
	if err != nil {
		return nil, dialError{err}
	}
	return conn, nil
}

// accept runs the user's hook on a new connection, and then the Locker's checks.
func (s *store) accept(ctx context.Context, conn *pgx.Conn) (serverInfo, error) {
	if hook := s.poolConfig.AfterConnect; hook != nil {
		if err := hook(ctx, conn); err != nil {
			return serverInfo{}, fmt.Errorf("AfterConnect: %w", err)
		}
	}
	return s.preflight(ctx, conn)
}
