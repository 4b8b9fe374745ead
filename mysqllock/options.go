package mysqllock

import (
	"math"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/sqlstore"
)

type settings struct{ sqlstore.Settings }

var defaults = settings{sqlstore.Settings{MaxConns: 20, MaxLocks: math.MaxInt}}

// WithRowLocks makes an exclusive holder also take SELECT … FOR UPDATE, like the URL's mode=row.
func WithRowLocks() distlock.Option { return distlock.WithSetting(func(s *settings) { s.Rows = true }) }

// WithLeases takes no named lock, like the URL's mode=lease. A hold then outlasts its connection.
func WithLeases() distlock.Option { return distlock.WithSetting(func(s *settings) { s.Leases = true }) }

// WithMaxConns caps the connections on which the Locker holds the server's locks, or in
// lease mode all its connections, like the URL's max_conns. The default is 20.
func WithMaxConns(count int) distlock.Option {
	return distlock.WithSetting(func(s *settings) { s.MaxConns = count })
}
