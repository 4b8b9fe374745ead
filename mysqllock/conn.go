package mysqllock

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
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
	var id int64
	err = c.sql.QueryRowContext(ctx, fmt.Sprintf(`SET SESSION wait_timeout = %[1]d, net_read_timeout = %[1]d, net_write_timeout = %[1]d;
		DO GET_LOCK(CONCAT(%[2]s, CONNECTION_ID()), 0); SELECT CONNECTION_ID()`, s.idleSeconds, markPrefix)).Scan(&id)
	if err != nil {
		c.Close()
		return nil, classify(err)
	}
	c.guard = fmt.Sprintf(`SET unique_checks = IF(%s AND IS_USED_LOCK(CONCAT(%s, %d)) <=> CONNECTION_ID(), 1, 2); `, isPrimary, markPrefix, id)
	return c, nil
}

func (c *conn) Exchange(ctx context.Context, message sqlstore.Message) (answer sqlstore.Answer, _ error) {
	answer.Taken = make([]bool, len(message.Attempts))
	columns := make([]any, len(message.Attempts))
	for i := range columns {
		columns[i] = &answer.Taken[i]
	}
	rows, err := c.sql.QueryContext(ctx, strings.TrimSuffix(c.guard+c.store.script(message.Releases, message.Attempts), "; "))
	if err == nil {
		if rows.Next() {
			err = rows.Scan(columns...)
		}
		if err == nil && rows.NextResultSet() && rows.Next() {
			err = rows.Scan(&answer.Latest)
		}
		err = cmp.Or(err, rows.Err(), rows.Close())
	}
	switch number := errorNumber(err); {
	case number == notPrimary:
		return answer, errStaleConn
	case number == noSuchTable:
		_ = c.store.write(ctx, readTables) // for the next attempt
	case c.store.Rows && (number == lockTimedOut || number == rowIsLocked): // plain SQL has the row
		return sqlstore.Answer{}, nil
	}
	return answer, classify(err)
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
