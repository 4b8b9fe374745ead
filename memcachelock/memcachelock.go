// Package memcachelock keeps locks in Memcached. Waiters poll and are served in no
// order, and there are no fencing tokens. Use it to save duplicate work, not to protect data.
//
// Importing it registers the schemes memcached and memcache. See docs/memcached.md.
package memcachelock

import (
	"context"
	"errors"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
)

// New returns a Locker that uses client, and never closes it. If client has
// several servers, every Locker must list the same ones in the same order.
func New(ctx context.Context, client *memcache.Client, options ...distlock.Option) (*distlock.Locker, error) {
	return distlock.New(ctx, func(config driver.Config) (*driver.Connector, error) {
		if client == nil {
			return nil, errors.New("the Memcached client is nil")
		}
		return newConnector(config, func(ctx context.Context) (driver.Driver, error) {
			s := &store{client: client}
			if err := s.start(ctx, config); err != nil {
				return nil, err
			}
			config.Logger.Info("distlock: evictions cannot be seen through your client, so an evicted lock is free for another holder; " + evictionCure)
			return s, nil
		})
	}, options...)
}
