package mysqllock

import (
	"math"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/sqlstore"
)

type settings struct{ sqlstore.Settings }

var defaults = settings{sqlstore.Settings{MaxConns: 20, MaxLocks: math.MaxInt}}

type setting func(*settings)

func (setting) Backend() string { return "mysqllock" }

// WithRowLocks makes an exclusive holder also take SELECT … FOR UPDATE, like the URL's mode=row.
func WithRowLocks() distlock.Option { return setting(func(s *settings) { s.Rows = true }).add }

// WithLeases takes no named lock, like the URL's mode=lease. A hold then outlasts its connection.
func WithLeases() distlock.Option { return setting(func(s *settings) { s.Leases = true }).add }

// WithMaxConns caps the connections on which the Locker holds the server's locks, or in
// lease mode all its connections, like the URL's max_conns. The default is 20.
func WithMaxConns(count int) distlock.Option {
	return setting(func(s *settings) { s.MaxConns = count }).add
}

func (change setting) add(config *driver.Config) { config.Settings = append(config.Settings, change) }

func (s *settings) apply(config driver.Config) error {
	for _, candidate := range config.Settings {
		if change, ours := candidate.(setting); ours {
			change(s)
		}
	}
	return s.Check(config)
}
