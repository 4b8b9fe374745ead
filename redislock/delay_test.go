package redislock_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/internal/timing"
	"github.com/distlock/distlock/redislock"
)

func TestLockDelayLetsTheOldHolderBeToldFirst(t *testing.T) {
	t.Parallel()
	// Each loses the hold that is taken after it has been prepared.
	losses := map[string]func(*testing.T, *testserver.Server, *redis.Client) (lose func()){
		"restart": func(_ *testing.T, server *testserver.Server, _ *redis.Client) func() { return server.Restart },
		"snapshot": func(t *testing.T, server *testserver.Server, admin *redis.Client) func() {
			locktest.Must(t, admin.Save(t.Context()).Err())
			return server.Restart
		},
		"flush": func(t *testing.T, _ *testserver.Server, admin *redis.Client) func() {
			return func() { locktest.Must(t, admin.FlushDB(t.Context()).Err()) }
		},
		"promotion": func(t *testing.T, _ *testserver.Server, admin *redis.Client) func() {
			return func() { // the same process comes back as the primary, with its marker but without the hold
				locktest.Must(t, admin.Del(t.Context(), "distlock:job").Err())
				locktest.Must(t, admin.Do(t.Context(), "replicaof", "127.0.0.1", testserver.UnusedPort(t)).Err())
				locktest.Must(t, admin.Do(t.Context(), "replicaof", "no", "one").Err())
			}
		},
	}
	tests := map[string]func(*testing.T){}
	for name, prepare := range losses {
		tests[name] = func(t *testing.T) {
			const delay = 2 * time.Second
			server := testserver.Redis(t)
			url := "redis://" + server.Address + "?ttl=2s&lock_delay=2s"
			holder, link := locktest.OpenLinked(t, url)
			other := locktest.Open(t, url)
			locktest.Cycle(t, holder, "job")
			lose := prepare(t, server, testserver.RedisClient(t, server))
			lease := locktest.Lock(t, holder, "job")
			link.Blackhole()
			began := time.Now()
			lose()
			if _, err := other.Mutex("free").TryLock(t.Context()); !errors.Is(err, distlock.ErrUnavailable) || !strings.Contains(err.Error(), "lock_delay") {
				timing.Miss(t, "TryLock during the delay: %v", err)
			}
			next := locktest.Lock(t, other, "job")
			if waited := time.Since(began); waited < delay || lease.Context().Err() == nil || next.Token() <= lease.Token() {
				t.Errorf("token %d was granted after %v, and the holder of token %d has the error %v", next.Token(), waited, lease.Token(), lease.Context().Err())
			}
			locktest.UnlockAtClose(locktest.Succeeds(other.Mutex("new", distlock.WithWait(0)).Lock(t.Context()))(t))
			// A server that has only restarted needs no new delay for a prefix that it has never seen.
			if name == "restart" {
				locktest.Lasts(t, next, delay)
				locktest.UnlockAtClose(locktest.Succeeds(locktest.Open(t, url+"&prefix=new").Mutex("job").TryLock(t.Context()))(t))
			}
		}
	}
	locktest.Together(t, tests)
}

func TestLockDelayIsRefusedWhereItCannotWork(t *testing.T) {
	t.Parallel()
	server := testserver.Redis(t)
	addUser(t, testserver.RedisClient(t, server), "")
	_ = locktest.OpenFails(t, "redis://app:"+locktest.Secret+"@"+server.Address+"?lock_delay=30s", "+info")
	_ = locktest.OpenFails(t, "redis://"+server.Address+"?lock_delay=10s", "longest TTL")
	_ = locktest.OpenFails(t, "redis+cluster://"+server.Address+"?lock_delay=30s", "Cluster")
	if _, err := redislock.New(t.Context(), testserver.RedisClient(t, server), redislock.WithLockDelay(time.Second)); err == nil {
		t.Error("a delay that is shorter than the TTL was accepted")
	}
}
