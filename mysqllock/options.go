package mysqllock

import (
	"fmt"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
)

type settings struct {
	rowLocks bool
	maxConns int
}

var defaults = settings{maxConns: 20}

type setting func(*settings)

func (setting) Backend() string { return "mysqllock" }

// WithRowLocks holds each lock with SELECT … FOR UPDATE, like the URL's mode=row.
func WithRowLocks() distlock.Option { return setting(func(s *settings) { s.rowLocks = true }).add }

// WithMaxConns caps the connections on which the Locker holds and awaits locks,
// like the URL's max_conns. The default is 20.
func WithMaxConns(count int) distlock.Option {
	return setting(func(s *settings) { s.maxConns = count }).add
}

func (change setting) add(config *driver.Config) { config.Settings = append(config.Settings, change) }

func (s *settings) apply(given []driver.Setting) error {
	for _, candidate := range given {
		if change, ours := candidate.(setting); ours {
			change(s)
		}
	}
	if s.maxConns < 1 {
		return fmt.Errorf("WithMaxConns(%d): give 1 or more", s.maxConns)
	}
	return nil
}
