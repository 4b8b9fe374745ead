// Package etcdlock keeps locks in etcd 3.4 or later.
//
// Importing it registers the schemes etcd and etcds. See docs/etcd.md.
package etcdlock

import (
	"context"
	"errors"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
)

// New returns a Locker on client, which it never closes or reconfigures.
func New(ctx context.Context, client *clientv3.Client, options ...distlock.Option) (*distlock.Locker, error) {
	return distlock.New(ctx, func(config driver.Config) (*driver.Connector, error) {
		if client == nil || client.Ctx() == nil || client.KV == nil || client.Lease == nil || client.Watcher == nil {
			return nil, errors.New("the etcd client is nil or incomplete: " +
				"make it with clientv3.New, or with NewCtxClient and a KV, a Lease and a Watcher")
		}
		return &driver.Connector{Guarantees: guarantees, Connect: func(ctx context.Context) (driver.Driver, error) {
			return connect(ctx, client, config, func() {}, nil)
		}}, nil
	}, options...)
}
