package mysqllock

import (
	"cmp"
	"context"
	"database/sql"
	"log/slog"
	"time"

	"github.com/go-sql-driver/mysql"

	"github.com/distlock/distlock/internal/dialer"
)

const (
	poolSize = 4
	// poolTimeout frees the place of a connection that the pool began on its own, in an outage.
	poolTimeout = 10 * time.Second

	// readCommitted keeps the next transaction from locking the gaps between rows.
	readCommitted = `SET TRANSACTION ISOLATION LEVEL READ COMMITTED; `
	// serverMicros is the server's clock in Unix microseconds, in any time zone.
	serverMicros = `TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))`
)

// makePools overrides whatever in the user's configuration, or the server's, would change the meaning of a statement.
func (s *store) makePools(client *mysql.Config) error {
	dial := s.config.Dial
	if client.DialFunc != nil {
		dial = client.DialFunc
	}
	s.conns = dialer.New(dial)
	client.Logger = slog.NewLogLogger(s.config.Logger.Handler(), slog.LevelDebug)
	client.MultiStatements = true // names and values go in as hex, so none can end a statement
	s.connectTimeout = max(client.Timeout, s.config.Timeout, 3*time.Second)
	client.Timeout = cmp.Or(client.Timeout, s.connectTimeout)
	err := client.Apply(
		mysql.AddParam("autocommit", "1"),
		mysql.AddParam("completion_type", "'NO_CHAIN'"),
		mysql.AddParam("sql_mode", "'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION'"),
		// A statement that a backup holds up must not hold up the heartbeats behind it.
		mysql.AddParam("lock_wait_timeout", "1"),
		mysql.AddParam("innodb_lock_wait_timeout", "1"))
	if err != nil {
		return err
	}

	client.DialFunc, client.ReadTimeout, client.WriteTimeout = s.conns.Dial, poolTimeout, poolTimeout
	forPool, err := mysql.NewConnector(client)
	if err != nil {
		return err
	}
	client.DialFunc, client.ReadTimeout, client.WriteTimeout = s.dialWatched, 0, 0
	forSessions, err := mysql.NewConnector(client)
	if err != nil {
		return err
	}
	s.pool, s.sessions = sql.OpenDB(forPool), sql.OpenDB(forSessions)
	s.pool.SetMaxOpenConns(poolSize)
	s.pool.SetMaxIdleConns(poolSize)
	s.pool.SetConnMaxIdleTime(s.idleLimit)
	s.sessions.SetMaxIdleConns(0)
	return nil
}

// exec runs a script on the pool.
func (s *store) exec(ctx context.Context, script string) error {
	return s.withTables(ctx, func() error {
		_, err := s.pool.ExecContext(ctx, script)
		return err
	})
}

// query runs a statement on the pool. For each row it fills columns, and then calls each if that is not nil.
func (s *store) query(ctx context.Context, statement string, each func(), columns ...any) error {
	return s.withTables(ctx, func() error {
		rows, err := s.pool.QueryContext(ctx, statement)
		if err != nil {
			return err
		}
		defer func() { _ = rows.Close() }()
		for rows.Next() {
			if err := rows.Scan(columns...); err != nil {
				return err
			}
			if each != nil {
				each()
			}
		}
		return rows.Err()
	})
}
