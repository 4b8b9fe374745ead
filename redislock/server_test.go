package redislock_test

import (
	"errors"
	"net"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/faultnet"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

func TestKeyOfAnotherTypeIsAHolder(t *testing.T) {
	server := testserver.Redis(t)
	client, locker := testserver.RedisClient(t, server), locktest.Open(t, "redis://"+server.Address+"?prefix=")
	locktest.Must(t, client.HSet(t.Context(), "job", "client:thread", 1).Err())
	locktest.Refused(t, locker, "job")
	line := locktest.Succeeds(locker.Inspect(t.Context(), "job"))(t)
	if err := locker.Break(t.Context(), line.Holders[0]); !line.Holders[0].Foreign || !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("breaking %+v, which may be data: %v", line, err)
	}
	waiter := locktest.Start(t.Context(), locker, "job")
	locktest.Must(t, client.Del(t.Context(), "job").Err())
	locktest.Granted(t, waiter, locktest.Prompt)
}

// Replication is cut, a lock is taken, and the replica takes over.
func TestFailoverDropsNoLockThatReplicasAcknowledged(t *testing.T) {
	t.Parallel()
	primary, replica := testserver.Redis(t), testserver.Redis(t)
	ctx, promoted := t.Context(), testserver.RedisClient(t, replica)
	replication, relay := locktest.Succeeds(faultnet.New())(t), locktest.Succeeds(net.Listen("tcp", "127.0.0.1:0"))(t)
	defer replication.Close()
	defer func() { _ = relay.Close() }()
	go replication.Serve(relay, primary.Address)
	host, port, _ := net.SplitHostPort(relay.Addr().String())
	locktest.Must(t, promoted.ReplicaOf(ctx, host, port).Err())

	careful, hasty := locktest.Open(t, "redis://"+primary.Address+"?replicas=1&ttl=10s"), locktest.Open(t, "redis://"+primary.Address+"?ttl=2s")
	locktest.Lock(t, careful, "acknowledged")
	replication.Blackhole()
	if _, err := careful.Mutex("unacknowledged", distlock.WithWait(3*time.Second)).Lock(ctx); !errors.Is(err, distlock.ErrUnavailable) || !strings.Contains(err.Error(), "replicas") {
		t.Fatalf("a lock that no replica has: %v", err)
	}
	dropped := locktest.Lock(t, hasty, "unreplicated")
	primary.Kill()
	locktest.Must(t, promoted.ReplicaOf(ctx, "NO", "ONE").Err())

	successor := locktest.Open(t, "redis://"+replica.Address+"?lock_delay=0s")
	locktest.Refused(t, successor, "acknowledged")
	if token := locktest.Cycle(t, successor, "unreplicated"); token <= dropped.Token() {
		t.Errorf("token %d came after %d", token, dropped.Token())
	}
	locktest.Lost(t, dropped, locktest.Prompt)
}

func TestOneCallersErrorFailsNoOtherInItsBatch(t *testing.T) {
	t.Parallel()
	server := testserver.Redis(t)
	ctx, admin := t.Context(), testserver.RedisClient(t, server)
	locktest.Must(t, admin.ACLSetUser(ctx, "app", "on", ">"+locktest.Secret, "+@all", "&*", "~distlock:%*", "~distlock:good*", "~distlock:damaged").Err())
	locktest.Must(t, admin.Set(ctx, "distlock:%{0}:queue:distlock:damaged", "not a queue", 0).Err())
	for _, bad := range []string{"forbidden", "damaged"} {
		locker, link := locktest.OpenLinked(t, "redis://app:"+locktest.Secret+"@"+server.Address)
		locktest.FailsAlone(t, locker, link, bad)
	}
}

func TestFullMemoryIsAnOutageThatCostsNoHolderItsLock(t *testing.T) {
	locktest.Timed(t, func(t *testing.T) {
		server := testserver.Redis(t)
		locker := locktest.Open(t, "redis://"+server.Address+"?ttl=2s")
		lease := locktest.Lock(t, locker, "job")
		reader := locktest.Succeeds(locker.RWMutex("read").RLock(t.Context()))(t)
		locktest.Must(t, testserver.RedisClient(t, server).ConfigSet(t.Context(), "maxmemory", "1").Err())
		if _, err := locker.Mutex("other").TryLock(t.Context()); !errors.Is(err, distlock.ErrUnavailable) {
			t.Errorf("TryLock: %v", err)
		}
		locktest.Lasts(t, lease, 2500*time.Millisecond)
		locktest.Must(t, errors.Join(lease.Unlock(t.Context()), reader.Unlock(t.Context())))
	})
}

// The scripts parse holders' and waiters' values, which anyone may have written.
func FuzzStoredValues(f *testing.F) {
	for _, value := range []string{"", "x", "0:", "1:x", ":dl1x:", "a:dl1x:b:", "99999999999999999999999", "\x00\xff", "dl1s", "dl1s3"} {
		f.Add(value)
	}
	server := testserver.Redis(f)
	client, locker := testserver.RedisClient(f, server), locktest.Open(f, "redis://"+server.Address+"?lock_delay=0s")
	living := regexp.MustCompile(`^\d{13,}:`)
	f.Fuzz(func(t *testing.T, value string) {
		ctx := t.Context()
		locktest.Must(t, errors.Join(client.FlushAll(ctx).Err(), client.Set(ctx, "distlock:job", value, 0).Err(),
			client.ZAdd(ctx, "distlock:%{0}:queue:distlock:job", redis.Z{Member: "id"}).Err(),
			client.HSet(ctx, "distlock:%{0}:waiters:distlock:job", "id", value).Err()))
		locktest.Refused(t, locker, "job")
		locktest.Succeeds(locker.Inspect(ctx, "job"))(t)
		if living.MatchString(value) {
			return // it may be a waiter with a deadline to come
		}
		waiter := locktest.Start(ctx, locker, "job")
		locktest.Must(t, client.Del(ctx, "distlock:job").Err())
		locktest.Must(t, locktest.Granted(t, waiter, locktest.Prompt).Unlock(ctx))
	})
}
