package redislock_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/faultnet"
	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/once"
)

// Each loses the hold that is taken after it has been prepared.
var losses = map[string]func(*testing.T, *testserver.Server) (lose func()){
	"restart": func(_ *testing.T, server *testserver.Server) func() { return server.Restart },
	"snapshot": func(t *testing.T, server *testserver.Server) func() {
		locktest.Must(t, testserver.RedisClient(t, server).Save(t.Context()).Err())
		return server.Restart
	},
	"flush": func(t *testing.T, server *testserver.Server) func() {
		admin := testserver.RedisClient(t, server)
		return func() {
			locktest.Must(t, errors.Join(admin.FlushAll(t.Context()).Err(), admin.ConfigResetStat(t.Context()).Err()))
		}
	},
}

func onEachLoss(t *testing.T, test func(t *testing.T, server *testserver.Server, prepare func() (lose func()))) {
	t.Parallel()
	tests := map[string]func(*testing.T){}
	for name, prepare := range losses {
		tests[name] = func(t *testing.T) {
			server := testserver.Redis(t)
			test(t, server, func() func() { return prepare(t, server) })
		}
	}
	locktest.Together(t, tests)
}

func TestRunningLockerWaitsForAHolderThatIsCutOff(t *testing.T) {
	onEachLoss(t, func(t *testing.T, server *testserver.Server, prepare func() func()) {
		url := "redis://" + server.Address + "?ttl=2s"
		holder, link := locktest.OpenLinked(t, url)
		other, own := locktest.Open(t, url), newLocker(t, testserver.RedisClient(t, server), distlock.WithTTL(2*time.Second))
		// Only the Lockers know of this counter, which is ahead of the clock.
		lose := prepare()
		locktest.Must(t, own.RaiseTokens(t.Context(), time.Now().Add(time.Hour).UnixMicro()*64))
		lease := locktest.Lock(t, holder, "job")
		link.Blackhole()
		lose()
		locktest.InGrace(t, own, "job")
		locktest.TakesOver(t, other, "job", lease)
	})
}

func TestHolderObjectsToANewProcess(t *testing.T) {
	onEachLoss(t, func(t *testing.T, server *testserver.Server, prepare func() func()) {
		holder := locktest.Open(t, "redis://"+server.Address)
		lose := prepare()
		locktest.Lock(t, holder, "job")
		lose()
		other := locktest.OpenUnaware(t, "redis://"+server.Address)
		locktest.InGrace(t, other, "job")
		locktest.Must(t, other.Ping(t.Context()))
	})
}

func TestLockDelayCoversAServerThatLooksNew(t *testing.T) {
	onEachLoss(t, func(t *testing.T, server *testserver.Server, prepare func() func()) {
		url, admin := "redis://"+server.Address+"?ttl=2s&lock_delay=2s", testserver.RedisClient(t, server)
		locktest.Eventually(t, "the server is older than the delay", func() bool {
			return !slices.Contains([]string{"", "0", "1", "2"}, admin.InfoMap(t.Context()).Item("Server", "uptime_in_seconds"))
		})
		holder, link := locktest.OpenLinked(t, url)
		lose := prepare()
		lease := locktest.Succeeds(holder.Mutex("job").TryLock(t.Context()))(t) // the server has lost nothing for that long
		link.Blackhole()
		lose()
		locktest.TakesOver(t, locktest.Open(t, url), "job", lease)
	})
}

func TestPromotedReplicaThatLacksTheHold(t *testing.T) {
	locktest.Timed(t, func(t *testing.T) {
		primary, replica := testserver.Redis(t), testserver.Redis(t)
		ctx, promoted := t.Context(), testserver.RedisClient(t, replica)
		holder := locktest.Open(t, "redis://"+primary.Address+"?ttl=3s")
		host, port, _ := net.SplitHostPort(primary.Address)
		locktest.Must(t, promoted.ReplicaOf(ctx, host, port).Err())
		locktest.Eventually(t, "the replica has the marker", func() bool { return promoted.Exists(ctx, "distlock:%{0}:holds").Val() == 1 })
		// The first replica changed master_replid, and nothing was lost.
		locktest.Succeeds(holder.Mutex("other").TryLock(ctx))(t)
		demote(t, replica)
		lease := locktest.Lock(t, holder, "job")
		primary.Kill()
		locktest.Must(t, promoted.ReplicaOf(ctx, "NO", "ONE").Err())
		locktest.TakesOver(t, locktest.Open(t, "redis://"+replica.Address+"?ttl=1s"), "job", lease)
	})
}

func TestGracePeriodNeedsInfo(t *testing.T) {
	t.Parallel()
	limited, renamed := testserver.Redis(t), testserver.Redis(t, "--rename-command", "INFO", "")
	addUser(t, testserver.RedisClient(t, limited), "-info")
	for _, url := range []string{"redis://" + login + limited.Address, "redis://" + renamed.Address} {
		_ = locktest.OpenFails(t, url, "+info", "lock_delay=0s")
		_ = locktest.OpenFails(t, url+"?lock_delay=30s", "+info", "lock_delay=0s")
		_ = locktest.OpenFails(t, url+"?lock_delay=10s", "longest TTL")
		locktest.Cycle(t, locktest.Open(t, url+"?lock_delay=0s"), "job")
	}
}

// evict fills the server with cache entries until key is gone.
func evict(t *testing.T, admin *redis.Client, key string) {
	entry, count := strings.Repeat("x", 16<<10), 0
	locktest.Eventually(t, "the key is evicted", func() bool {
		_, _ = admin.Pipelined(t.Context(), func(pipeline redis.Pipeliner) error { // a write may find the memory full
			for range 32 {
				count++
				pipeline.Set(t.Context(), fmt.Sprint("{", key, "}", count), entry, time.Hour)
			}
			return nil
		})
		return admin.Exists(t.Context(), key).Val() == 0
	})
}

func TestEvictedLockIsNotGrantedEarly(t *testing.T) {
	t.Parallel()
	tests := map[string]func(*testing.T){}
	for _, policy := range []string{"volatile-ttl", "volatile-random", "allkeys-random"} {
		tests[policy] = func(t *testing.T) {
			server := testserver.Redis(t, "--maxmemory", "3mb", "--maxmemory-policy", policy)
			ctx, url, admin := t.Context(), "redis://"+server.Address+"?ttl=10m", testserver.RedisClient(t, server)
			holder, other := locktest.Open(t, url), locktest.Open(t, url)
			_, err := once.Do(ctx, other, "key", time.Hour, func(context.Context) ([]byte, error) { return nil, nil })
			if err == nil || !strings.Contains(err.Error(), "noeviction") {
				t.Errorf("once.Do: %v", err)
			}
			leases := map[string]*distlock.Lease{"job": locktest.Lock(t, holder, "job"), "read": locktest.Succeeds(holder.RWMutex("read").RLock(ctx))(t)}
			for name := range leases {
				evict(t, admin, "distlock:"+name)
				if _, err := other.Mutex(name).TryLock(ctx); !errors.Is(err, distlock.ErrLocked) && !errors.Is(err, distlock.ErrUnavailable) {
					t.Errorf("TryLock of the evicted lock %q: %v", name, err)
				}
			}
			if strings.HasPrefix(policy, "volatile") { // which cannot evict the marker, so only those names wait
				locktest.Cycle(t, other, "free")
				if err := leases["job"].Unlock(ctx); !errors.Is(err, distlock.ErrLost) {
					t.Errorf("Unlock: %v", err)
				}
				locktest.Cycle(t, other, "job")
			}
		}
	}
	locktest.Together(t, tests)
}

// The waiter's place outlasts an eviction of the hold and the record, and another Locker's try hands it the lock.
func TestWaiterIsNotHandedAnEvictedLock(t *testing.T) {
	t.Parallel()
	server := testserver.Redis(t)
	ctx, url, admin := t.Context(), "redis://"+server.Address, testserver.RedisClient(t, server)
	holder, link := locktest.OpenLinked(t, url)
	var log locktest.Log
	other, next := locktest.Open(t, url), locktest.Open(t, url, log.Option())
	locktest.Lock(t, holder, "job")
	waiter := locktest.Start(ctx, next, "job")
	locktest.Claims(t, harness.Redis(url, admin).Claims, "job", 2)
	link.Blackhole()
	locktest.Must(t, admin.Del(ctx, "distlock:job", "distlock:%{0}:holds").Err())
	_, _ = other.Mutex("job").TryLock(ctx) // only its effect on the queue counts
	locktest.Eventually(t, "the waiter acts", func() bool { return len(waiter) > 0 || log.Has("grace period") })
	if len(waiter) > 0 {
		t.Errorf("the waiter got %+v", <-waiter)
	}
}

func TestRecordForgetsDeadHolders(t *testing.T) {
	t.Parallel()
	server := testserver.Redis(t)
	ctx, admin := t.Context(), testserver.RedisClient(t, server)
	locktest.Must(t, admin.HSet(ctx, "distlock:%{0}:holds", "distlock:dead", "1700000000000:").Err())
	locktest.Cycle(t, locktest.Open(t, "redis://"+server.Address), "job")
	if fields := admin.HKeys(ctx, "distlock:%{0}:holds").Val(); len(fields) != 1 || fields[0] != "" {
		t.Errorf("the record has the fields %q", fields)
	}
}

// The holder had the first two servers. Nobody but the third can tell that the second is not new.
func TestQuorumServerThatLooksNewBesideAnOlderOne(t *testing.T) {
	locktest.Timed(t, func(t *testing.T) {
		servers := startQuorum(t)
		url := harness.Quorum(t, servers, "").URL
		holder, link := locktest.OpenLinked(t, url)
		locktest.Lasts(t, locktest.Lock(t, holder, "job"), 2*time.Second)
		link.Blackhole()
		locktest.Must(t, testserver.RedisClient(t, servers[2]).Del(t.Context(), "distlock:job").Err())
		servers[1].Restart()
		if _, err := locktest.OpenUnaware(t, url).Mutex("job").TryLock(t.Context()); err == nil {
			t.Error("the lock has two holders")
		}
	})
}

func TestHolderOnAFormerPrimaryIsToldFirst(t *testing.T) {
	locktest.Timed(t, func(t *testing.T) {
		group, toSentinels := testserver.RedisSentinel(t), locktest.Succeeds(faultnet.New())(t)
		t.Cleanup(toSentinels.Close)
		former, url := group.Nodes[0], group.URL()+"?ttl=2s"
		holder := locktest.Open(t, url, distlock.WithSetting(func(config *driver.Config) {
			config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
				if address == former.PeerAddress {
					return new(net.Dialer).DialContext(ctx, network, former.Address)
				}
				return toSentinels.Dial(ctx, network, address)
			}
		}))
		// One Sentinel speaks for the others while it reaches them.
		other := locktest.Open(t, "redis+sentinel://"+group.Sentinels[0].Address+"/"+testserver.SentinelMaster+"?ttl=2s")
		lease := locktest.Lock(t, holder, "job")
		locktest.Lasts(t, lease, time.Second)
		toSentinels.Blackhole()
		former.Peers.Blackhole()
		locktest.TakesOver(t, other, "job", lease)
	})
}

func TestClusterShardsForgetSeparately(t *testing.T) {
	locktest.Timed(t, func(t *testing.T) {
		nodes := testserver.RedisCluster(t, "--maxmemory", "6mb", "--maxmemory-policy", "allkeys-random")
		ctx, url, client := t.Context(), "redis+cluster://"+testserver.Hosts(nodes), clusterClient(t, nodes)
		holder, link := locktest.OpenLinked(t, url)
		other := locktest.Open(t, url)
		names := map[*redis.Client]string{}
		for i := 0; len(names) < 3; i++ {
			names[locktest.Succeeds(client.MasterForKey(ctx, fmt.Sprint("distlock:", i)))(t)] = fmt.Sprint(i)
		}
		for _, name := range names {
			locktest.Lock(t, holder, name)
		}
		link.Blackhole()
		faults := []func(*redis.Client, string){
			func(primary *redis.Client, _ string) { locktest.Must(t, primary.FlushAll(ctx).Err()) },
			func(primary *redis.Client, name string) { evict(t, primary, "distlock:"+name) },
			func(primary *redis.Client, name string) { // the replica takes over without the hold
				locktest.Must(t, errors.Join(primary.Del(ctx, "distlock:"+name).Err(), primary.Wait(ctx, 1, time.Second).Err()))
				for i, node := range nodes[:3] {
					if node.Address == primary.Options().Addr {
						replica := testserver.RedisClient(t, nodes[3+i])
						locktest.Must(t, replica.ClusterFailover(ctx).Err())
						locktest.Eventually(t, "the promotion", func() bool { return strings.Contains(replica.Info(ctx).Val(), "role:master") })
					}
				}
			},
		}
		for primary, name := range names {
			locktest.Refused(t, other, name)
			locktest.Cycle(t, other, "{distlock:"+name+"}") // the same slot
			faults[0](primary, name)
			faults = faults[1:]
			locktest.InGrace(t, other, "{distlock:"+name+"}")
		}
	})
}
