package etcdlock_test

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/etcdlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/internal/timing"
)

// loginLifetime is how long the servers of these tests keep a token, rounded up for their one-second sweep.
const loginLifetime = 4500 * time.Millisecond

func connectAs(t *testing.T, server *testserver.Server, config clientv3.Config) *clientv3.Client {
	t.Helper()
	config.Endpoints, config.Logger = []string{server.Address}, zap.NewNop()
	client := locktest.Succeeds(clientv3.New(config))(t)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func TestExpiredLogin(t *testing.T) { t.Parallel(); withEachKindOfLogin(t, testserver.SystemEtcd) }

func TestLongExpiredLoginOnTheNewestRelease(t *testing.T) {
	withEachKindOfLogin(t, testserver.NewestEtcd(t))
}

func withEachKindOfLogin(t *testing.T, binary string) {
	key := filepath.Join(t.TempDir(), "key")
	locktest.Must(t, os.WriteFile(key, []byte("a key for tests"), 0o600))
	for kind, flag := range map[string]string{"simple": "--auth-token-ttl=3", "jwt": "--auth-token=jwt,sign-method=HS256,ttl=3s,priv-key=" + key} {
		timing.Run(t, kind, func(t *testing.T) {
			checkExpiredLogin(t, testserver.EtcdOf(t, binary, flag), binary == testserver.SystemEtcd, kind == "jwt")
		})
	}
}

func checkExpiredLogin(t *testing.T, server *testserver.Server, refusesLoginWithOldToken, jwt bool) {
	ctx := t.Context()
	enableAuth(t, server, "distlock/")
	login := func(user string) *clientv3.Client {
		return connectAs(t, server, clientv3.Config{Username: user, Password: locktest.Secret})
	}
	// Each TTL gives a Locker from a URL, and one on the user's own client.
	lockers := func(ttl time.Duration) map[string]*distlock.Locker {
		client := login("app")
		if refusesLoginWithOldToken {
			client.Auth = testserver.EtcdClient(t, server).Auth // as docs/etcd.md advises
		}
		return map[string]*distlock.Locker{
			"url": locktest.Open(t, "etcd://app:"+locktest.Secret+"@"+server.Address, distlock.WithTTL(ttl)),
			"own": openOn(t, client, distlock.WithTTL(ttl)),
		}
	}
	idle, renewing, watching := lockers(time.Minute), lockers(3*time.Second), lockers(time.Hour)
	var held []*distlock.Lease
	for name := range idle {
		held = append(held, locktest.Lock(t, renewing[name], "renewed-"+name))
		locktest.Lock(t, watching[name], "first-"+name) // its watch keeps a stream open
	}
	static := connectAs(t, server, clientv3.Config{Token: locktest.Succeeds(login("app").Authenticate(ctx, "app", locktest.Secret))(t).Token})
	cannotLogIn := openOn(t, static)
	locktest.Lasts(t, held[0], loginLifetime)

	for name := range idle {
		locktest.Cycle(t, idle[name], "idle")
		// With a TTL of an hour, only a watch can bring the news in time.
		watched := locktest.Lock(t, watching[name], "watched")
		locktest.Lasts(t, watched, 300*time.Millisecond)
		locktest.Succeeds(login("root").Delete(ctx, "distlock/watched/", clientv3.WithPrefix()))(t)
		locktest.Lost(t, watched, locktest.Prompt)
	}
	if _, err := cannotLogIn.Mutex("job").Lock(locktest.Within(t, locktest.Timeout)); !errors.Is(err, rpctypes.ErrInvalidAuthToken) || errors.Is(err, distlock.ErrUnavailable) {
		t.Errorf("with a fixed token that has expired: %v", err)
	}
	if jwt { // any change to users or roles makes every JWT stale
		locktest.Succeeds(login("root").RoleAdd(ctx, "unrelated"))(t)
		for _, locker := range idle {
			locktest.Cycle(t, locker, "idle")
		}
	}
	for _, lease := range held {
		locktest.Must(t, lease.Unlock(ctx))
	}
}

// openOn returns a Locker on client that is closed with the test.
func openOn(t *testing.T, client *clientv3.Client, options ...distlock.Option) *distlock.Locker {
	t.Helper()
	locker := locktest.Succeeds(etcdlock.New(t.Context(), client, append(options, locktest.KnownNew)...))(t)
	t.Cleanup(func() { _ = locker.Close() })
	return locker
}
