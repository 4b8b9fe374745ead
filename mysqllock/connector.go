package mysqllock

import (
	"cmp"
	"context"
	sqldriver "database/sql/driver"
	"errors"
	"fmt"
	"io"
)

// pinSettings overrides whatever in the user's configuration, or the server's,
// would change the meaning of a statement.
//
// The lock timeouts are short so that a statement which a backup blocks does not
// delay the renewals behind it. READ COMMITTED does not lock the gaps between rows.
// MariaDB and MySQL each skip the comment that is meant for the other.
const pinSettings = `SET NAMES utf8mb4;
	SET SESSION autocommit = 1, completion_type = 'NO_CHAIN', sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION',
		sql_select_limit = 18446744073709551615, sql_big_selects = 1, sql_safe_updates = 0, unique_checks = 1, group_concat_max_len = 1024,
		lock_wait_timeout = 1, innodb_lock_wait_timeout = 1
		/*M! , max_statement_time = 0, idle_transaction_timeout = 0, idle_readonly_transaction_timeout = 0, idle_write_transaction_timeout = 0 */
		/*!80000 , max_execution_time = 0 */;
	SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED; `

// A connector pins the settings of each new connection, and runs the preflight
// on it. The address may lead to another server than it did at Open.
type connector struct {
	sqldriver.Connector
	preflight *preflight
	settings  string
}

func (c connector) Connect(ctx context.Context) (sqldriver.Conn, error) {
	conn, err := c.Connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	if err := c.prepare(ctx, conn); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}

func (c connector) prepare(ctx context.Context, conn sqldriver.Conn) error {
	rows, err := conn.(sqldriver.QueryerContext).QueryContext(ctx, c.settings+showVariables, nil)
	if err != nil {
		return err
	}
	server, row := variables{}, make([]sqldriver.Value, 2)
	for err == nil {
		if err = rows.Next(row); err == nil {
			server[fmt.Sprintf("%s", row[0])] = fmt.Sprintf("%s", row[1])
		} else if errors.Is(err, io.EOF) {
			err = rows.(sqldriver.RowsNextResultSet).NextResultSet()
		}
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	if err := cmp.Or(err, rows.Close()); err != nil {
		return err
	}
	return c.preflight.check(server)
}
