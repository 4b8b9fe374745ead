package mysqllock

import (
	"context"
	"database/sql"
	sqldriver "database/sql/driver"
	"errors"
	"strconv"
	"strings"

	"github.com/distlock/distlock/driver"
)

// The methods in this file use the pool, and run only on a primary. All their errors are classified.

func (s *store) exec(ctx context.Context, script string) error {
	return s.withConn(ctx, func(conn *sql.Conn) error {
		_, err := conn.ExecContext(ctx, requirePrimary+script)
		return err
	})
}

// write is like exec, but creates the tables if the script misses one.
func (s *store) write(ctx context.Context, script string) error {
	return s.withTables(ctx, func() error { return s.exec(ctx, script) })
}

// query scans each row into columns, and then calls each if that is not nil.
func (s *store) query(ctx context.Context, statement string, each func(), columns ...any) error {
	return s.withConn(ctx, func(conn *sql.Conn) error {
		rows, err := conn.QueryContext(ctx, requirePrimary+statement)
		if err != nil {
			return err
		}
		defer func() { _ = rows.Close() }()
		for rows.Next() {
			if err := rows.Scan(columns...); err != nil {
				return err
			} else if each != nil {
				each()
			}
		}
		return rows.Err()
	})
}

// withTables runs call. If a table is missing, it creates the tables and runs call again.
func (s *store) withTables(ctx context.Context, call func() error) error {
	err := call()
	if errorNumber(err) == noSuchTable {
		schema := strings.Replace(schemaSQL, strconv.Itoa(longestKey), strconv.Itoa(s.preflight.variables().longestKey()), 1)
		// Many Lockers may start together, and each waits for the one that is creating a table.
		if err = s.exec(ctx, "SET lock_wait_timeout = 10; "+schema+"SET lock_wait_timeout = 1"); err == nil {
			err = call()
		}
	}
	return err
}

// withConn runs call on a connection of the pool, and discards that connection
// after an outage. If the statement did not run because the connection was stale,
// withConn takes the next one, so that it gets past all those to an old primary.
func (s *store) withConn(ctx context.Context, call func(*sql.Conn) error) error {
	for range s.RecordConns() + 1 {
		conn, err := s.pool.Conn(ctx)
		if err != nil {
			return classify(err)
		}
		err = call(conn)
		stale := errorNumber(err) == notPrimary || errors.Is(err, errStaleConn) || errors.Is(err, sqldriver.ErrBadConn)
		if err = classify(err); stale || errors.Is(err, driver.ErrUnavailable) && errorNumber(err) != noSuchTable {
			_ = conn.Raw(func(any) error { return sqldriver.ErrBadConn })
		}
		_ = conn.Close()
		if !stale {
			return err
		}
	}
	return errStaleConn
}
