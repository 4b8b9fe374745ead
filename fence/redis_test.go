package fence_test

import (
	"context"
	"slices"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/fence/redisfence"
	"github.com/distlock/distlock/internal/faultnet"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

func TestRedis(t *testing.T) {
	t.Parallel()
	address := testserver.Redis(t).Address
	at := place{"redis", address}
	data := at.open(t).(redisTarget)
	ctx, client := t.Context(), data.UniversalClient

	t.Run("Format", func(t *testing.T) {
		locktest.Must(t, data.add(ctx, "{7}a\xff", 1<<53+1, "x"))
		const fenceKey = "distlock:%{7}:fence:{7}a\xff"
		if keys := slices.Sorted(slices.Values(client.Keys(ctx, "*").Val())); !slices.Equal(keys, []string{fenceKey, "{7}a\xff"}) {
			t.Errorf("the keys are %q", keys)
		}
		if token, ttl := client.Get(ctx, fenceKey).Val(), client.TTL(ctx, fenceKey).Val(); token != "9007199254740993" || ttl != -1 {
			t.Errorf("the fence holds %q, with a TTL of %v", token, ttl)
		}
		locktest.Must(t, client.Set(ctx, fenceKey, "not a token, but longer than one", 0).Err())
		wantMention(t, data.add(ctx, "{7}a\xff", 1, "!"), "does not hold a token")
	})
	keepsTheRule(t, at)
	t.Run("RefusesAFrozenHolder", func(t *testing.T) { refusesFrozenHolders(t, "redis://"+address, at) })
	t.Run("RepliesAsTheCommandDoes", func(t *testing.T) {
		if err := redisfence.Do(ctx, client, "cart", 2, "HGET", "tea").Err(); err != redis.Nil { //nolint:errorlint // as users of go-redis compare it
			t.Errorf("a missing field: %v", err)
		}
		if added := locktest.Succeeds(redisfence.Do(ctx, client, "cart", 2, "hset", "tea", 1, "milk", []byte("\xff")).Int())(t); added != 2 {
			t.Errorf("%d fields were added", added)
		}
		if values := locktest.Succeeds(redisfence.Do(ctx, client, "cart", 2, "HMGET", "tea", "milk").StringSlice())(t); !slices.Equal(values, []string{"1", "\xff"}) {
			t.Errorf("the values are %q", values)
		}
		wantMention(t, redisfence.Do(ctx, client, "cart", 2, "INCR").Err(), "WRONGTYPE")
		wantMention(t, redisfence.Do(ctx, client, "cart", 2, "HSTE").Err(), "Unknown Redis command")
	})
	t.Run("LostReplyRunsTheCommandOnce", func(t *testing.T) {
		link := locktest.Succeeds(faultnet.New())(t)
		defer link.Close()
		distant := redis.NewClient(&redis.Options{Addr: address, Dialer: link.Dial})
		defer func() { _ = distant.Close() }()
		locktest.Must(t, redisfence.Do(ctx, distant, "count", 2, "INCR").Err())
		link.LoseReply(0)
		err := redisfence.Do(ctx, distant, "count", 2, "INCR").Err()
		if count := client.Get(ctx, "count").Val(); count != "2" || err == nil {
			t.Errorf("two calls counted to %s, and the second returned %v", count, err)
		}
	})
	t.Run("ReadAndDeleteKeepOldHoldersOut", func(t *testing.T) {
		locktest.Must(t, data.add(ctx, "draft", 1, "x"))
		locktest.Must(t, redisfence.Do(ctx, client, "draft", 2, "GET").Err())
		wantStale(t, data.add(ctx, "draft", 1, "!"))
		locktest.Must(t, redisfence.Do(ctx, client, "draft", 3, "DEL").Err())
		wantStale(t, data.add(ctx, "draft", 2, "!"))
		wantText(t, data, "draft", "")
	})
	t.Run("Example", func(t *testing.T) {
		locker := locktest.Open(t, "redis://"+address)
		err := locker.Do(ctx, "report", func(ctx context.Context) error {
			token, _ := distlock.TokenFrom(ctx, "report")
			return redisfence.Do(ctx, client, "report:latest", token, "SET", "all is well", "EX", 3600).Err()
		})
		locktest.Must(t, err)
		wantText(t, data, "report:latest", "all is well")
	})
	t.Run("Restore", func(t *testing.T) {
		locktest.Must(t, client.FlushDB(ctx).Err()) // other tests have used the greatest token that there is
		raiseCuresARestore(t, data, `(?m)^redis-cli EVAL "(.*)" 0$`, func(script string) string {
			return locktest.Succeeds(client.Eval(ctx, script, nil).Text())(t)
		})
	})
}

func TestRedisCluster(t *testing.T) {
	t.Parallel()
	hosts := testserver.Hosts(testserver.RedisCluster(t))
	at := place{"redis", hosts}
	keepsTheRule(t, at)
	t.Run("RefusesAFrozenHolder", func(t *testing.T) { refusesFrozenHolders(t, "redis+cluster://"+hosts, at) })
}
