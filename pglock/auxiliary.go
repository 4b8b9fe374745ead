package pglock

import (
	"cmp"
	"context"
	"errors"
	"net"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/driverkit/dialer"
)

const auxiliaryConns = 4

// openAuxiliary makes the auxiliary pool, which runs the queries of results and inspection. Those may be slow or
// interrupted, so they stay off the connections that hold locks. In lease mode it runs every query.
func (s *store) openAuxiliary() (*pgxpool.Pool, error) {
	config := s.poolConfig.Copy()
	config.MaxConns, config.MinConns, config.MinIdleConns = auxiliaryConns, 0, 0
	// A connection outlasts the time between two renewals, which keep it for the holder of a result's lock.
	config.MaxConnIdleTime, config.HealthCheckPeriod = min(max(s.config.TTL/2, 10*time.Second), time.Minute), 5*time.Second
	if s.leases {
		config.MaxConns, config.MaxConnIdleTime = int32(s.leaseConns()), time.Minute
	}
	config.AfterConnect, config.AfterRelease, config.ConnConfig.OnNotification = s.setUpAuxiliary, nil, nil
	config.ConnConfig.OnNotice = noteCancelledCommit
	config.BeforeClose = func(conn *pgx.Conn) {
		if s.poolConfig.BeforeClose != nil {
			s.poolConfig.BeforeClose(conn)
		}
		if conn.IsClosed() { // otherwise pgx keeps an interrupted connection's place in the pool for 15 s
			_ = conn.PgConn().Conn().Close()
		}
	}
	config.PrepareConn = func(_ context.Context, conn *pgx.Conn) (bool, error) { return !s.hasLeft(serverOf(conn)), nil }
	config.ConnConfig.DialFunc = s.dialAuxiliary
	pool, err := pgxpool.NewWithConfig(s.life, config)
	if err != nil {
		return nil, err
	}
	if !s.tasks.Go(func() { <-s.life.Done(); pool.Close() }) {
		pool.Close()
		return nil, errClosed
	}
	return pool, nil
}

const serverKey = "distlock.server"

func serverOf(conn *pgx.Conn) serverInfo { return conn.PgConn().CustomData()[serverKey].(serverInfo) }

func (s *store) setUpAuxiliary(ctx context.Context, conn *pgx.Conn) error {
	ctx, cancel := context.WithTimeout(ctx, setupTimeout)
	defer cancel()
	server, err := s.accept(ctx, conn)
	conn.PgConn().CustomData()[serverKey] = server
	if err == nil && !server.pooled { // a pooler may give the backend, with its settings, to other clients
		_, err = conn.PgConn().Exec(ctx, setAll(false, readCommitted, "idle_session_timeout=0").sql).ReadAll()
	}
	if err == nil {
		err = s.commits.check(ctx, conn)
	}
	return err
}

// acquiring marks the context under which the auxiliary pool connects.
type acquiring struct{}

// dialAuxiliary refuses to carry the cancel request that pgx sends for an interrupted query, so the query runs to
// its end. PgBouncer 1.18 exits if the sender of a cancel request hangs up, as an interrupted program soon does.
func (s *store) dialAuxiliary(ctx context.Context, network, address string) (net.Conn, error) {
	if ctx.Value(acquiring{}) == nil {
		return nil, errors.ErrUnsupported
	}
	return s.dial(ctx, network, address)
}

func (s *store) acquire(ctx context.Context) (*pgxpool.Conn, error) {
	pool, err := s.auxiliary()
	if err != nil {
		return nil, err
	}
	end, err := s.commits.beginProbe(ctx)
	if err != nil {
		return nil, err
	}
	conn, err := pool.Acquire(context.WithValue(ctx, acquiring{}, true))
	end(err)
	return conn, classify(err)
}

// onAuxiliary calls use with a connection of the auxiliary pool, and classifies the error. If that connection's
// server has become read-only, it tries once more on a new connection.
func (s *store) onAuxiliary(ctx context.Context, use func(*pgx.Conn) error) error {
	s.trimmer.Begin()
	defer s.trimmer.End()
	for retried := false; ; retried = true {
		conn, err := s.acquire(ctx)
		if err != nil {
			return err
		}
		err = use(conn.Conn())
		standby := errors.Is(err, errStandby)
		if standby {
			s.leave(serverOf(conn.Conn()))
		} else if err != nil && sqlState(err) == "" && conn.Conn().IsClosed() && !errors.Is(err, driver.ErrUnavailable) {
			if err = dialer.Failure(err); ctx.Err() == nil {
				pool, _ := s.auxiliary()
				pool.Reset() // its other connections have probably failed too
			}
		}
		conn.Release()
		if !standby || retried {
			return classify(err)
		}
	}
}

func (s *store) trimAuxiliary() {
	pool, err := s.auxiliary()
	if err != nil || s.leases { // lease mode has few connections, and uses them all the time
		return
	}
	for i, conn := range pool.AcquireAllIdle(s.life) {
		if i > 0 {
			_ = conn.Conn().Close(s.life)
		}
		conn.Release()
	}
}

// keepAuxiliary keeps a connection open for the holder of a result's lock. It will
// need one to save, and by then the fleet's waiters may have filled the server.
func (s *store) keepAuxiliary() {
	ctx, cancel := context.WithTimeout(s.life, s.config.Timeout)
	defer cancel()
	_ = s.onAuxiliary(ctx, func(conn *pgx.Conn) error { return conn.Ping(ctx) }) // the save reports any error
}

// collect returns all the rows of a statement. It creates no tables: if one is
// missing, it runs the statement again after standIn, which is a WITH clause.
func collect[T any](ctx context.Context, s *store, scan pgx.RowToFunc[T], standIn, sql string, arguments ...any) (items []T, err error) {
	err = s.onAuxiliary(ctx, func(conn *pgx.Conn) (err error) {
		if items, err = query(ctx, conn, scan, sql, arguments...); sqlState(err) == noSuchTable {
			items, err = query(ctx, conn, scan, standIn+sql, arguments...)
		}
		return err
	})
	return items, err
}

// query returns all the rows of a statement, or none and an error. A read-only
// server may have missed the latest writes, so its answer is errStandby.
func query[T any](ctx context.Context, conn *pgx.Conn, scan pgx.RowToFunc[T], sql string, arguments ...any) (items []T, err error) {
	var (
		encoded pgx.ExtendedQueryBuilder
		batch   pgconn.Batch
	)
	if err := encoded.Build(conn.TypeMap(), nil, arguments); err != nil {
		return nil, err
	}
	// The two statements share a transaction, so a pooler gives them one backend.
	batch.ExecParams(`SHOW transaction_read_only`, nil, nil, nil, nil)
	// Binary results do not depend on bytea_output or any other setting for output.
	batch.ExecParams(sql, encoded.ParamValues, nil, encoded.ParamFormats, []int16{pgx.BinaryFormatCode})
	results := conn.PgConn().ExecBatch(ctx, &batch)
	if results.NextResult() {
		if shown := results.ResultReader().Read(); len(shown.Rows) == 1 && string(shown.Rows[0][0]) == "on" {
			err = errStandby
		}
	}
	if err == nil && results.NextResult() {
		items, err = pgx.CollectRows(pgx.RowsFromResultReader(conn.TypeMap(), results.ResultReader()), scan)
	}
	if err = cmp.Or(err, results.Close()); err != nil {
		return nil, err
	}
	return items, nil
}
