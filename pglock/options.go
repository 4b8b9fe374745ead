package pglock

import (
	"errors"
	"fmt"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/sqlstore"
)

type settings struct {
	sqlstore.Settings
	sessionPooler bool
	keys          func(name string) (int64, error)
}

// A server with default settings has room for about 12,000 advisory locks, and
// takes no connections once they are used up.
var defaults = settings{Settings: sqlstore.Settings{MaxConns: 20, MaxLocks: 2048}}

// WithRowLocks makes a holder also take SELECT … FOR UPDATE, like the URL's mode=row.
func WithRowLocks() distlock.Option { return distlock.WithSetting(func(s *settings) { s.Rows = true }) }

// WithLeases takes no advisory lock, like the URL's mode=lease. A hold then outlasts its connection.
func WithLeases() distlock.Option { return distlock.WithSetting(func(s *settings) { s.Leases = true }) }

// WithSessionPooler allows advisory locks through a pooler that is in session
// mode, like the URL's pooler=session.
func WithSessionPooler() distlock.Option {
	return distlock.WithSetting(func(s *settings) { s.sessionPooler = true })
}

// WithMaxConns caps the connections on which the Locker holds the server's locks, or in
// lease mode all its connections, like the URL's max_conns. The default is 20.
func WithMaxConns(count int) distlock.Option {
	return distlock.WithSetting(func(s *settings) { s.MaxConns = count })
}

// WithMaxLocks caps the locks that the Locker holds in advisory
// mode, like the URL's max_locks. The default is 2,048.
func WithMaxLocks(count int) distlock.Option {
	return distlock.WithSetting(func(s *settings) { s.MaxLocks = count })
}

// WithKeys maps names to advisory keys, to share locks with code that calls
// pg_advisory_lock(bigint). The prefix then plays no part. Names with one key
// are one lock, and an error from key is reported as [distlock.ErrInvalidName].
// Lease mode refuses it.
func WithKeys(key func(name string) (int64, error)) distlock.Option {
	return distlock.WithSetting(func(s *settings) { s.keys = key })
}

func (s *settings) advisory() bool { return !s.Rows && !s.Leases }

func (s *settings) apply(config driver.Config) error {
	driver.Apply(config, s)
	switch {
	case s.MaxLocks < 1:
		return fmt.Errorf("WithMaxLocks(%d): give 1 or more", s.MaxLocks)
	case s.Leases && s.keys != nil:
		return errors.New("WithKeys shares advisory locks with other code, and lease mode takes none, so it would not exclude that code: use advisory or row mode")
	}
	return s.Check(config)
}
