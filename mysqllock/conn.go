package mysqllock

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/distlock/distlock/internal/dialer"
	"github.com/distlock/distlock/internal/sqlstore"
)

// markPrefix and a connection's id name a lock that each connection for companion locks holds. It is a stored format.
const markPrefix = `'distlock-companions-'`

// A conn is a connection for companion locks.
type conn struct {
	sql    *sql.Conn
	socket net.Conn
	store  *store
	guard  string // fails unless this is still the same session of a primary
}

type connKey struct{}

// dialForConn also gives the socket to the conn that ctx carries.
func (s *store) dialForConn(ctx context.Context, network, address string) (_ net.Conn, err error) {
	c := ctx.Value(connKey{}).(*conn)
	c.socket, err = s.sockets.Dial(ctx, network, address)
	return c.socket, err
}

func (s *store) Connect(ctx context.Context, _ bool) (_ sqlstore.Conn, err error) {
	c := &conn{store: s}
	if c.sql, err = s.companions.Conn(context.WithValue(ctx, connKey{}, c)); err != nil {
		return nil, classify(err)
	}
	id, _, err := c.Query(ctx, fmt.Sprintf(`SET SESSION wait_timeout = %[1]d, net_read_timeout = %[1]d, net_write_timeout = %[1]d;
		DO GET_LOCK(CONCAT(%[2]s, CONNECTION_ID()), 0); SELECT CONNECTION_ID()`, s.idleSeconds, markPrefix))
	if err != nil {
		c.Close()
		return nil, err
	}
	c.guard = fmt.Sprintf(`SET unique_checks = IF(%s AND IS_USED_LOCK(CONCAT(%s, %d)) <=> CONNECTION_ID(), 1, 2); `, isPrimary, markPrefix, id[0])
	return c, nil
}

func (c *conn) Query(ctx context.Context, script string) (numbers []int64, harmless bool, err error) {
	rows, err := c.sql.QueryContext(ctx, c.guard+script)
	if err == nil {
		for more := true; more && err == nil; more = rows.NextResultSet() {
			for number := int64(0); rows.Next(); numbers = append(numbers, number) {
				err = rows.Scan(&number)
			}
		}
		err = cmp.Or(err, rows.Err(), rows.Close())
	}
	switch number := errorNumber(err); {
	case number == notPrimary:
		return nil, false, errStaleConn
	case number == noSuchTable:
		_ = c.store.write(ctx, readTables) // for the next attempt
	case c.store.Rows && (number == lockTimedOut || number == rowIsLocked): // plain SQL has the row
		return append(numbers, -1), false, nil
	}
	return numbers, false, classify(err)
}

// Watch reads the socket, which the client library does only during a query. A server sends nothing unasked until it closes.
func (c *conn) Watch(ctx context.Context) error {
	defer context.AfterFunc(ctx, func() { _ = c.socket.SetReadDeadline(time.Now()) })()
	if _, err := c.socket.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
		return dialer.Failure(cmp.Or(err, net.ErrClosed))
	}
	return c.socket.SetReadDeadline(time.Time{})
}

func (c *conn) Close() { _ = c.sql.Close() }
