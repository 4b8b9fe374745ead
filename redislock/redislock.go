// Package redislock keeps locks in Redis or Valkey: one node, Sentinel, Cluster, or a quorum of independent servers.
//
// Importing it registers the schemes redis, redis+sentinel, redis+cluster and redis+quorum,
// and their TLS forms, which start with rediss. In each, valkey and valkeys may
// stand for redis and rediss. See docs/redis.md.
package redislock

import (
	"context"
	"errors"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
)

// New returns a Locker on client, which it never closes or reconfigures. It
// keeps one connection subscribed. A [redis.Ring] and a [redis.MultiDBClient]
// are refused, since they switch between servers that do not share their keys.
func New(ctx context.Context, client redis.UniversalClient, options ...distlock.Option) (*distlock.Locker, error) {
	return distlock.New(ctx, func(config driver.Config) (*driver.Connector, error) {
		switch client.(type) {
		case nil:
			return nil, errors.New("the Redis client is nil")
		case interface{ SetAddrs(map[string]string) }: // a Ring, or a type that embeds one
			return nil, errors.New("a redis.Ring can give one lock to two holders when a shard fails: use one server, Sentinel or Cluster")
		case redis.MultiDBCtrl:
			return nil, errors.New("a redis.MultiDBClient can give one lock to two holders when it fails over: pass a client of one of its databases")
		}
		_, clustered := client.(clusterClient)
		return newConnector(config, settings{}, clustered, func(s *store) { s.client = client })
	}, options...)
}

// WithReplicas makes an acquisition or renewal count only once that many
// replicas have it, like the URL's replicas parameter.
func WithReplicas(count int) distlock.Option {
	return distlock.WithSetting(func(s *settings) { s.replicas = count })
}

type settings struct{ replicas int }

// WithLockDelay is [distlock.WithLockDelay].
func WithLockDelay(delay time.Duration) distlock.Option { return distlock.WithLockDelay(delay) }
