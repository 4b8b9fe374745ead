package redislock_test

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/fence/redisfence"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/redislock"
)

func newLocker(t *testing.T, client redis.UniversalClient, options ...distlock.Option) *distlock.Locker {
	t.Helper()
	locker := locktest.Succeeds(redislock.New(t.Context(), client, append(options, locktest.KnownNew)...))(t)
	t.Cleanup(func() { _ = locker.Close() })
	return locker
}

// shareLocks checks that two Lockers see each other's readers, permits and tokens.
func shareLocks(t *testing.T, one, other *distlock.Locker) {
	t.Helper()
	ctx := locktest.Within(t, locktest.Timeout)
	for range 2 {
		one, other = other, one
		reader := locktest.Succeeds(one.RWMutex("file").RLock(ctx))(t)
		locktest.Must(t, locktest.Succeeds(other.RWMutex("file").TryRLock(ctx))(t).Unlock(ctx))
		locktest.Refused(t, other, "file")
		locktest.Must(t, reader.Unlock(ctx))

		first := locktest.Succeeds(one.Semaphore("pool", 2).TryLock(ctx))(t)
		second := locktest.Succeeds(other.Semaphore("pool", 2).TryLock(ctx))(t)
		for _, locker := range []*distlock.Locker{one, other} {
			if _, err := locker.Semaphore("pool", 2).TryLock(ctx); !errors.Is(err, distlock.ErrLocked) {
				t.Fatalf("a third holder of two permits: %v", err)
			}
		}
		locktest.Must(t, errors.Join(first.Unlock(ctx), second.Unlock(ctx)))
	}
	var last int64
	for range 50 {
		one, other = other, one
		token := locktest.Cycle(t, one, "job")
		if token <= last {
			t.Fatalf("token %d came after %d", token, last)
		}
		last = token
	}
}

func TestFailoverClusterClientSharesLocks(t *testing.T) {
	t.Parallel()
	group := testserver.RedisSentinel(t)
	client := redis.NewFailoverClusterClient(&redis.FailoverOptions{
		MasterName: testserver.SentinelMaster, SentinelAddrs: strings.Split(testserver.Hosts(group.Sentinels), ","), RouteRandomly: true,
	})
	t.Cleanup(func() { _ = client.Close() })
	locker := newLocker(t, client)
	// A counter that is ahead of the clock shows whether the two Lockers share it.
	locktest.Must(t, client.Set(t.Context(), "distlock:%{0}:sequence", time.Now().Add(time.Hour).UnixMicro(), 0).Err())
	shareLocks(t, locker, locktest.Open(t, group.URL()))
}

func TestClientSideCacheDoesNotAnswerForResults(t *testing.T) {
	t.Parallel()
	server := testserver.Redis(t)
	client := redis.NewClient(&redis.Options{Addr: server.Address, ClientSideCacheConfig: &redis.ClientSideCacheConfig{}})
	t.Cleanup(func() { _ = client.Close() })
	cached, other := newLocker(t, client).Driver().Info().Results, locktest.Open(t, "redis://"+server.Address)
	for i := range 300 {
		key := strconv.Itoa(i)
		before := locktest.Succeeds(cached.Load(t.Context(), key))(t).Value
		remember(t, other, key, "value")
		if after := locktest.Succeeds(cached.Load(t.Context(), key))(t).Value; before != nil || after == nil {
			t.Fatalf("key %s read as %q before its result was saved, and as %q afterwards", key, before, after)
		}
	}
}

// exponents is a hook under which scripts pass large numbers to commands as 1.7983145e+15, as Redis 7.2.0 does with round ones.
type exponents struct{}

const exponentsLua = `local server = redis
local function rewriting(call)
  return function(...)
    local arguments = {...}
    for i, argument in ipairs(arguments) do
      if type(argument) == 'number' and argument >= 1000 then arguments[i] = string.format('%.15e', argument) end
    end
    return call(unpack(arguments))
  end
end
local redis = {call = rewriting(server.call), pcall = rewriting(server.pcall), error_reply = server.error_reply}
`

func (exponents) DialHook(next redis.DialHook) redis.DialHook { return next }
func (exponents) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}

func (exponents) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, command redis.Cmder) error {
		if arguments := command.Args(); command.Name() == "eval" {
			arguments[1] = exponentsLua + arguments[1].(string)
		}
		return next(ctx, command)
	}
}

func TestScriptsFormatTheirOwnNumbers(t *testing.T) {
	t.Parallel()
	ctx, client := t.Context(), testserver.RedisClient(t, testserver.Redis(t))
	client.AddHook(exponents{})
	locker, other := newLocker(t, client), newLocker(t, client)
	lease := locktest.Lock(t, locker, "job")
	if counter := client.Get(ctx, "distlock:%{0}:sequence").Val(); counter != strconv.FormatInt(lease.Token()/64, 10) {
		t.Errorf("the counter is %q", counter)
	}
	waiter := locktest.Start(ctx, other, "job")
	locktest.Eventually(t, "the waiter has queued", func() bool { return len(locktest.Succeeds(locker.Inspect(ctx, "job"))(t).Waiters) == 1 })
	locktest.Must(t, lease.Unlock(ctx))
	locktest.Must(t, locktest.Granted(t, waiter, locktest.Prompt).Unlock(ctx))
	shareLocks(t, locker, other)

	const round = 1798314500000000
	for range 2 {
		locktest.Must(t, redisfence.Do(ctx, client, "count", round, "INCRBY", round).Err())
	}
}

func TestRuinedCounterHeals(t *testing.T) {
	t.Parallel()
	server := testserver.Redis(t)
	ctx, client, locker := t.Context(), testserver.RedisClient(t, server), locktest.Open(t, "redis://"+server.Address+"?lock_delay=0s")
	now := time.Now().Add(-time.Minute).UnixMicro()
	for ruined, least := range map[string]int64{"1.7e+15": now, "8.5e+15": 8.5e15, "text": now, "inf": now, "nan": now} {
		locktest.Must(t, client.Set(ctx, "distlock:%{0}:sequence", ruined, 0).Err())
		token := locktest.Cycle(t, locker, "job")
		if counter, err := client.Get(ctx, "distlock:%{0}:sequence").Int64(); err != nil || counter <= least || token != counter*64 {
			t.Errorf("after %s, the token is %d and the counter %d: %v", ruined, token, counter, err)
		}
	}
}
