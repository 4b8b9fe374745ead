// Package harness looks into each store for the conformance suite. It spells out
// the stored formats again, so that it does not depend on the backends that write them.
package harness

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock/conformance"
)

// TTL is short enough for a quick suite, and long enough for a busy machine.
const TTL = 2 * time.Second

var errNotHeld = errors.New("nobody holds the lock")

// Redis opens url, and looks into the store through client. Keys that contain one of uncounted do not count as stored.
func Redis(url string, client redis.UniversalClient, uncounted ...string) conformance.Harness {
	return conformance.Harness{
		URL: url,
		TTL: TTL,
		Claims: func(ctx context.Context, prefix, name string) (int, error) {
			hold := prefix + ":" + name
			queues, err := redisKeys(ctx, client, prefix+":%{*}:queue:"+hold)
			if err != nil {
				return 0, err
			}
			sharers, err := redisKeys(ctx, client, prefix+":%{*}:sharers:"+hold)
			if err != nil {
				return 0, err
			}
			return client.Eval(ctx, `local holder, claims = redis.call('GET', KEYS[1]), 0
				for i = 2, #KEYS do claims = claims + redis.call('ZCARD', KEYS[i]) end
				return claims + (holder and not holder:find('^dl1s') and 1 or 0)`, slices.Concat([]string{hold}, queues, sharers)).Int()
		},
		Stored: func(ctx context.Context, prefix string) (int, error) {
			keys, err := redisKeys(ctx, client, prefix+":*")
			for _, part := range append([]string{"}:sequence", "}:holds"}, uncounted...) { // at most one of those two in a slot
				keys = slices.DeleteFunc(keys, func(key string) bool { return strings.Contains(key, part) })
			}
			return len(keys), err
		},
		Forget: func(ctx context.Context, prefix string) error {
			keys, err := redisKeys(ctx, client, prefix+":*")
			slices.Sort(keys) // the records, with their markers, come first
			for _, key := range keys {
				err = errors.Join(err, client.Del(ctx, key).Err())
			}
			return err
		},
		Drop: func(ctx context.Context, prefix, name string) error {
			deleted, err := client.Del(ctx, prefix+":"+name).Result()
			if err == nil && deleted == 0 {
				return errNotHeld
			}
			return err
		},
	}
}

func redisKeys(ctx context.Context, client redis.UniversalClient, pattern string) ([]string, error) {
	cluster, clustered := client.(*redis.ClusterClient)
	if !clustered {
		return client.Keys(ctx, pattern).Result()
	}
	var (
		mu  sync.Mutex
		all []string
	)
	err := cluster.ForEachMaster(ctx, func(ctx context.Context, node *redis.Client) error {
		keys, err := node.Keys(ctx, pattern).Result()
		mu.Lock()
		defer mu.Unlock()
		all = append(all, keys...)
		return err
	})
	return all, err
}
