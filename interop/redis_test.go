package interop

import (
	"context"
	"testing"
	"time"

	bsm "github.com/bsm/redislock"
	"github.com/go-redsync/redsync/v4"
	redsyncredis "github.com/go-redsync/redsync/v4/redis"
	"github.com/go-redsync/redsync/v4/redis/goredis/v9"

	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	_ "github.com/distlock/distlock/redislock"
)

func TestRedis(t *testing.T) {
	t.Parallel()
	server := testserver.Redis(t)
	client, locker := testserver.RedisClient(t, server), locktest.Open(t, "redis://"+server.Address+"?prefix=")
	setNX := func(expiry time.Duration) oldClient {
		return func(ctx context.Context) (func() error, error) {
			for retry := time.Tick(20 * time.Millisecond); ; <-retry {
				if taken, err := client.SetNX(ctx, "orders:42", "mine", expiry).Result(); taken || err != nil {
					return func() error { return client.Del(ctx, "orders:42").Err() }, err
				}
			}
		}
	}
	for name, old := range map[string]oldClient{
		"redsync": func(ctx context.Context) (func() error, error) {
			mutex := redsync.New(goredis.NewPool(client)).NewMutex("orders:42", redsync.WithTries(1000))
			return func() error { _, err := mutex.UnlockContext(ctx); return err }, mutex.LockContext(ctx)
		},
		"bsm-redislock": func(ctx context.Context) (func() error, error) {
			lock, err := bsm.Obtain(ctx, client, "orders:42", time.Minute, &bsm.Options{RetryStrategy: bsm.LinearBackoff(20 * time.Millisecond)})
			return func() error { return lock.Release(ctx) }, err
		},
		"SET-NX":                setNX(time.Minute),
		"SET-NX-with-no-expiry": setNX(0),
	} {
		t.Run(name, func(t *testing.T) { excludeEachOther(t, old, locker, "orders:42") })
	}
}

func TestRedsyncOnThreeNodes(t *testing.T) {
	t.Parallel()
	for name, down := range map[string]int{"AllUp": 0, "OneDown": 1} {
		t.Run(name, func(t *testing.T) {
			var servers []*testserver.Server
			var pools []redsyncredis.Pool
			for i := range 3 {
				servers = append(servers, testserver.Redis(t))
				if pools = append(pools, goredis.NewPool(testserver.RedisClient(t, servers[i]))); i < down {
					servers[i].Kill()
				}
			}
			locker := locktest.Open(t, "redis+quorum://"+testserver.Hosts(servers)+"?prefix=&ttl=2s")
			locktest.Cycle(t, locker, "orders:42") // it waits for the lock delay of the new servers
			excludeEachOther(t, func(ctx context.Context) (func() error, error) {
				mutex := redsync.New(pools...).NewMutex("orders:42", redsync.WithTries(1000), redsync.WithFailFast(true))
				return func() error {
					if released, err := mutex.UnlockContext(ctx); !released {
						return err
					}
					return nil
				}, mutex.LockContext(ctx)
			}, locker, "orders:42")
		})
	}
}
