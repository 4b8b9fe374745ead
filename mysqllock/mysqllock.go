// Package mysqllock keeps locks in MySQL or MariaDB, as rows that expire, together with named locks or row locks.
//
// Importing it registers the schemes mysql and mariadb. See docs/mysql.md.
package mysqllock

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/go-sql-driver/mysql"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
)

// New returns a Locker that makes its own connections from a copy of client,
// which [mysql.ParseDSN] makes out of a DSN. It takes no *sql.DB, because a
// pool would close or reuse the connections on which locks are held.
func New(ctx context.Context, client *mysql.Config, options ...distlock.Option) (*distlock.Locker, error) {
	return distlock.New(ctx, func(config driver.Config) (*driver.Connector, error) {
		if client == nil {
			return nil, errors.New("the MySQL configuration is nil")
		}
		if client.DialFunc == nil && !slices.Contains([]string{"", "tcp", "tcp4", "tcp6", "unix"}, client.Net) {
			return nil, fmt.Errorf("the dialer that is registered for the network %q cannot be used: give it as the configuration's DialFunc", client.Net)
		}
		return newConnector(client.Clone(), defaults, config)
	}, options...)
}
