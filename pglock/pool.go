package pglock

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/sqlstore"
)

const (
	// poolSize leaves one of the Locker's connections for LISTEN.
	poolSize = 2
	// longestWaitForTurn bounds how long requests wait for each other before the pool grows.
	longestWaitForTurn = 400 * time.Millisecond
)

func (s *store) openPool() (err error) {
	config := s.poolConfig.Copy()
	config.MaxConns, config.MinConns, config.MinIdleConns = int32(min(s.RecordConns(), poolSize)), 0, 0
	config.MaxConnIdleTime, config.HealthCheckPeriod = time.Minute, 5*time.Second
	config.MaxConnLifetime = max(config.MaxConnLifetime, time.Minute) // a shorter one could leave no connection to renew on
	config.AfterConnect, config.AfterRelease = s.adopt, nil
	config.BeforeClose = func(conn *pgx.Conn) {
		if s.poolConfig.BeforeClose != nil {
			s.poolConfig.BeforeClose(conn)
		}
		hangUp(conn)
	}
	config.PrepareConn = func(_ context.Context, conn *pgx.Conn) (bool, error) { return !s.hasLeft(serverOf(conn)), nil }
	s.pool, err = pgxpool.NewWithConfig(context.Background(), config)
	return err
}

const serverKey = "distlock.server"

func serverOf(conn *pgx.Conn) serverInfo { return conn.PgConn().CustomData()[serverKey].(serverInfo) }

func (s *store) adopt(ctx context.Context, conn *pgx.Conn) error {
	ctx, cancel := context.WithTimeout(ctx, sqlstore.SetupTimeout)
	defer cancel()
	server, err := s.accept(ctx, conn)
	conn.PgConn().CustomData()[serverKey] = server
	if err == nil && !server.pooled { // a pooler may give the backend, with its settings, to other clients
		_, err = conn.PgConn().Exec(ctx, setAll(false, readCommitted, "idle_session_timeout=0")).ReadAll()
	}
	if err == nil {
		err = s.commits.check(ctx, conn)
	}
	return err
}

func (s *store) acquire(ctx context.Context) (conn *pgxpool.Conn, err error) {
	end, err := s.commits.beginProbe(ctx)
	if err != nil {
		return nil, err
	}
	defer func() { end(err) }()
	ctx = context.WithValue(ctx, connecting{}, true)
	// A call that makes the pool connect waits for that very connection. The one in use may be free much sooner.
	if stat := s.pool.Stat(); stat.AcquiredConns() > 0 && stat.TotalConns() < stat.MaxConns() {
		brief, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
		defer cancel()
		if conn, err = s.pool.Acquire(brief); brief.Err() == nil || err == nil {
			return conn, classify(err)
		}
	}
	conn, err = s.pool.Acquire(ctx)
	return conn, classify(err)
}

// awaitTurn makes requests take turns on one connection, until their waits add up to enough to justify a second.
// A new backend costs the server as much as dozens of edits, and a whole fleet would start them just when it is slow.
func (s *store) awaitTurn(ctx context.Context) (done func()) {
	if s.turn.TryLock() {
		return s.turn.Unlock
	} else if stat := s.pool.Stat(); stat.TotalConns() == stat.MaxConns() {
		s.waitedForTurn.Store(0)
		return func() {}
	}
	began, limit := time.Now(), min(s.config.TTL/8, longestWaitForTurn)
	ctx, cancel := context.WithTimeout(ctx, limit-time.Duration(s.waitedForTurn.Load()))
	defer cancel()
	err := s.turn.Lock(ctx)
	s.waitedForTurn.Add(int64(time.Since(began)))
	if err != nil {
		return func() {}
	}
	return s.turn.Unlock
}

// use calls run with a connection of the pool, and classifies the error. If writes is set, the connection first
// creates what is missing. If its server has become read-only or has lost a table, use tries once more on a new one.
func (s *store) use(ctx context.Context, writes bool, run func(*pgx.Conn) error) error {
	defer s.awaitTurn(ctx)()
	for retried := false; ; retried = true {
		pooled, err := s.acquire(ctx)
		if err != nil {
			return err
		}
		conn := pooled.Conn()
		if writes {
			err = s.setUp(ctx, conn)
		}
		if err == nil {
			err = run(conn)
		}
		if err == nil && conn.PgConn().CustomData()[unreplicatedKey] != nil {
			err = errUnreplicated
		}
		state, again := sqlState(err), false
		switch {
		case state == readOnly, errors.Is(err, errStandby):
			s.leave(serverOf(conn))
			err, again = errStandby, true
		case errors.Is(err, errOutOfRange), state == noSuchTable, state == noSuchFunction:
			s.pool.Reset() // the next connection sets up whatever is missing, and reserves more tokens
			again = state != ""
		case errors.Is(err, errUnreplicated):
			_ = conn.Close(ctx)
		case err != nil && conn.IsClosed() && ctx.Err() != nil:
			s.commits.abandon()
		case err != nil && conn.IsClosed():
			s.pool.Reset() // its other connection has probably failed too
			err = failure.AsOutage(err)
		}
		pooled.Release()
		if !again || retried {
			return classify(err)
		}
	}
}

// collect returns all the rows of a statement.
func collect[T any](ctx context.Context, s *store, writes bool, scan pgx.RowToFunc[T], sql string, arguments ...any) (items []T, err error) {
	err = s.use(ctx, writes, func(conn *pgx.Conn) (err error) {
		items, err = query(ctx, conn, scan, sql, arguments...)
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
