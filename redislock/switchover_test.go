package redislock_test

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/fence/redisfence"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/once"
)

// A hostName leads new connections to whichever server it points at, and leaves old ones open.
type hostName struct {
	target atomic.Pointer[testserver.Server]
}

func (n *hostName) dial(ctx context.Context, network, _ string) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, network, n.target.Load().Address)
}

func (n *hostName) open(t *testing.T, options ...distlock.Option) *distlock.Locker {
	return locktest.Open(t, "redis://"+n.target.Load().Address, append(options, distlock.WithSetting(func(config *driver.Config) { config.Dial = n.dial }))...)
}

// client returns a client whose pool has several idle connections.
func (n *hostName) client(t *testing.T) *redis.Client {
	client := redis.NewClient(&redis.Options{Addr: n.target.Load().Address, Dialer: n.dial, PoolFIFO: true})
	t.Cleanup(func() { _ = client.Close() })
	for range 8 {
		conn := client.Conn()
		defer func() { _ = conn.Close() }()
		locktest.Must(t, conn.Ping(t.Context()).Err())
	}
	return client
}

// demote makes server a replica that receives nothing, so that each answer from it is out of date.
func demote(t *testing.T, server *testserver.Server) {
	locktest.Must(t, testserver.RedisClient(t, server).ReplicaOf(t.Context(), "127.0.0.1", testserver.UnusedPort(t)).Err())
}

func remember(t *testing.T, locker *distlock.Locker, key, value string) string {
	t.Helper()
	return string(locktest.Succeeds(once.Do(locktest.Within(t, locktest.Timeout), locker, key, time.Hour, func(context.Context) ([]byte, error) { return []byte(value), nil }))(t))
}

// Each case has a Locker of its own, so that its request is the first to meet the demoted server.
func TestSwitchoverBehindOneName(t *testing.T) {
	t.Parallel()
	former, next := testserver.Redis(t), testserver.Redis(t)
	var name hostName
	name.target.Store(former)
	const ttl = 5 * time.Minute            // no heartbeat comes in time to hide a lost wakeup
	undelayed := distlock.WithLockDelay(0) // the two servers share no data
	direct := locktest.Open(t, "redis://"+next.Address)
	before := name.open(t, distlock.WithTTL(ttl), undelayed)
	oldToken := locktest.Lock(t, before, "released since").Token()
	remember(t, before, "result", "old")
	remember(t, direct, "result", "new")
	locktest.Lock(t, direct, "taken since")

	cases := map[string]func(*testing.T, *distlock.Locker){
		"TryLock": func(t *testing.T, locker *distlock.Locker) {
			lease := locktest.Succeeds(locker.Mutex("released since").TryLock(t.Context()))(t)
			locktest.Refused(t, direct, "released since")
			locktest.Must(t, lease.Unlock(t.Context()))
			if lease.Token() <= oldToken {
				t.Errorf("token %d came after %d", lease.Token(), oldToken)
			}
		},
		"Result": func(t *testing.T, locker *distlock.Locker) {
			if got := remember(t, locker, "result", "again"); got != "new" {
				t.Errorf("the result is %q", got)
			}
		},
		"Inspect": func(t *testing.T, locker *distlock.Locker) {
			if line := locktest.Succeeds(locker.Inspect(t.Context(), "taken since"))(t); len(line.Holders) != 1 {
				t.Errorf("the holders are %v", line.Holders)
			}
		},
		"List": func(t *testing.T, locker *distlock.Locker) {
			var names []string
			for line, err := range locker.List(t.Context(), "taken") {
				locktest.Must(t, err)
				names = append(names, line.Name)
			}
			if len(names) != 1 {
				t.Errorf("the names are %q", names)
			}
		},
		"Wakeup": func(t *testing.T, locker *distlock.Locker) {
			lease := locktest.Lock(t, direct, "job")
			waiter := locktest.Start(t.Context(), locker, "job")
			locktest.Eventually(t, "the waiter has queued", func() bool {
				return len(locktest.Succeeds(direct.Inspect(t.Context(), "job"))(t).Waiters) == 1
			})
			locktest.Must(t, lease.Unlock(t.Context()))
			locktest.Must(t, locktest.Granted(t, waiter, locktest.Prompt).Unlock(t.Context()))
		},
	}
	lockers := map[string]map[string]*distlock.Locker{}
	for title := range cases {
		own := newLocker(t, name.client(t), distlock.WithTTL(ttl), undelayed)
		lockers[title] = map[string]*distlock.Locker{"URL": name.open(t, distlock.WithTTL(ttl), undelayed), "OwnClient": own}
		locktest.Cycle(t, lockers[title]["URL"], "opens the connections")
	}
	data, refusesStale := name.client(t), name.open(t, undelayed)
	locktest.Cycle(t, refusesStale, "opens the connections")
	locktest.Must(t, redisfence.Do(t.Context(), data, "data", 1, "SET", "old").Err())

	demote(t, former)
	if _, err := before.Mutex("other").TryLock(t.Context()); !errors.Is(err, distlock.ErrUnavailable) {
		t.Errorf("while the name still leads to the replica: %v", err)
	}
	if got, err := redisfence.Do(t.Context(), data, "data", 1, "GET").Text(); !redis.IsReadOnlyError(err) {
		t.Errorf("a fenced read of the replica: %q, %v", got, err)
	}
	name.target.Store(next)
	for title, check := range cases {
		for kind, locker := range lockers[title] {
			t.Run(title+"/"+kind, func(t *testing.T) { check(t, locker) })
		}
	}
	t.Run("Masterdown", func(t *testing.T) {
		locktest.Must(t, testserver.RedisClient(t, former).ConfigSet(t.Context(), "replica-serve-stale-data", "no").Err())
		locktest.Cycle(t, refusesStale, "job")
	})
}

func TestHolderKeepsItsLockThroughASwitchover(t *testing.T) {
	locktest.Timed(t, func(t *testing.T) {
		former, next := testserver.Redis(t), testserver.Redis(t)
		ctx, promoted := t.Context(), testserver.RedisClient(t, next)
		host, port, _ := net.SplitHostPort(former.Address)
		locktest.Must(t, promoted.ReplicaOf(ctx, host, port).Err())
		var name hostName
		name.target.Store(former)
		locker := newLocker(t, name.client(t), distlock.WithTTL(3*time.Second))
		lease := locktest.Lock(t, locker, "job")
		locktest.Eventually(t, "the replica has the lock", func() bool { return promoted.Exists(ctx, "distlock:job").Val() == 1 })

		locktest.Must(t, promoted.ReplicaOf(ctx, "NO", "ONE").Err())
		demote(t, former)
		name.target.Store(next)
		locktest.Lasts(t, lease, 3500*time.Millisecond)
		locktest.Refused(t, locktest.Open(t, "redis://"+next.Address+"?lock_delay=0s"), "job")
		locktest.Must(t, lease.Unlock(ctx))
	})
}

func TestNewConnectionsAreChecked(t *testing.T) {
	t.Parallel()
	first, second := testserver.Redis(t), testserver.Redis(t, "--replica-read-only", "no")
	var name hostName
	name.target.Store(first)
	locker := name.open(t, distlock.WithLockDelay(0))
	demote(t, first)
	demote(t, second)
	name.target.Store(second)
	if _, err := locker.Mutex("job").TryLock(t.Context()); !errors.Is(err, distlock.ErrUnavailable) || !strings.Contains(err.Error(), "replica") {
		t.Errorf("on a replica that takes writes: %v", err)
	}
	locktest.Must(t, testserver.RedisClient(t, second).ReplicaOf(t.Context(), "NO", "ONE").Err())
	locktest.Cycle(t, locker, "job")
}

func TestTokensRiseAfterARestore(t *testing.T) {
	locktest.Timed(t, func(t *testing.T) {
		dir := t.TempDir()
		server := testserver.Redis(t)
		ctx, admin := t.Context(), testserver.RedisClient(t, server)
		var name hostName
		name.target.Store(server)
		locker := name.open(t, distlock.WithTTL(3*time.Second))
		remember(t, locker, "early", "first")
		released := locktest.Lock(t, locker, "released")
		locktest.Must(t, admin.Save(ctx).Err())
		backup := locktest.Succeeds(os.ReadFile(filepath.Join(admin.ConfigGet(ctx, "dir").Val()["dir"], "dump.rdb")))(t)
		locktest.Must(t, os.WriteFile(filepath.Join(dir, "dump.rdb"), backup, 0o600))
		locktest.Must(t, released.Unlock(ctx))
		locktest.Cycle(t, locker, "job")
		forgotten := locktest.Lock(t, locker, "job")

		name.target.Store(testserver.Redis(t, "--dir", dir))
		server.Kill()
		locktest.Lost(t, forgotten, locktest.Prompt)
		for _, lock := range []string{"job", "released"} {
			if token := locktest.Cycle(t, locker, lock); token <= forgotten.Token() {
				t.Errorf("%s: token %d came after %d", lock, token, forgotten.Token())
			}
		}
		if got := remember(t, locker, "early", "second"); got != "first" {
			t.Errorf("the result in the backup is %q", got)
		}
	})
}
