package pglock

import (
	"cmp"
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

const (
	sideConns = 4
	sideIdle  = 10 * time.Second
)

// A sidePool runs the queries of results and inspection. They may be slow or
// interrupted, so they stay off the sessions that hold locks.
type sidePool struct {
	mu   sync.Mutex
	pool *pgxpool.Pool // nil until it is needed
}

func (s *store) openSide() (*pgxpool.Pool, error) {
	s.side.mu.Lock()
	defer s.side.mu.Unlock()
	if s.side.pool != nil {
		return s.side.pool, nil
	}
	config := s.poolConfig.Copy()
	config.MaxConns, config.MinConns, config.MinIdleConns = sideConns, 0, 0
	config.MaxConnIdleTime, config.HealthCheckPeriod = sideIdle, sideIdle/2
	config.PrepareConn, config.BeforeAcquire, config.AfterRelease = nil, nil, nil //nolint:staticcheck // the user may have set the old hook
	config.ConnConfig.ValidateConnect = refuseStandby
	config.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeExec // prepares nothing, so it passes a transaction pooler
	config.ConnConfig.DialFunc = s.dialSide
	pool, err := pgxpool.NewWithConfig(s.life, config)
	if err != nil {
		return nil, err
	}
	if !s.tasks.Go(func() { <-s.life.Done(); pool.Close() }) {
		pool.Close()
		return nil, errClosed
	}
	s.side.pool = pool
	return pool, nil
}

// acquiring marks the context under which the side pool connects.
type acquiring struct{}

// dialSide refuses the request to cancel that pgx sends for an interrupted query,
// so that query runs to its end. PgBouncer 1.18 exits if the sender of one hangs
// up, and a program that is interrupted closes its Locker next.
func (s *store) dialSide(ctx context.Context, network, address string) (net.Conn, error) {
	if ctx.Value(acquiring{}) == nil {
		return nil, errors.ErrUnsupported
	}
	return s.conns.Dial(ctx, network, address)
}

// onSide runs query on a connection of the side pool, and explains its error.
func (s *store) onSide(ctx context.Context, query func(*pgx.Conn) error) error {
	pool, err := s.openSide()
	if err != nil {
		return err
	}
	err = pool.AcquireFunc(context.WithValue(ctx, acquiring{}, true), func(conn *pgxpool.Conn) error {
		err := query(conn.Conn())
		if sqlState(err) == noSuchTable {
			return cmp.Or(oneAtATime(ctx, conn.Conn(), schemaSQL), err)
		}
		return err
	})
	if err != nil {
		return explain(err)
	}
	return nil
}

// collect returns all the rows of a query on the side pool, or none and an error.
func collect[T any](ctx context.Context, s *store, scan pgx.RowToFunc[T], sql string, arguments ...any) (items []T, err error) {
	err = s.onSide(ctx, func(conn *pgx.Conn) (err error) {
		rows, _ := conn.Query(ctx, sql, arguments...) // CollectRows reports its error
		items, err = pgx.CollectRows(rows, scan)
		return err
	})
	return items, err
}
