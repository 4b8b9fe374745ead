package torture

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

type redisNodes map[*testserver.Server]*redis.Client

func connectTo(t *testing.T, servers []*testserver.Server) redisNodes {
	nodes := redisNodes{}
	for _, s := range servers {
		nodes[s] = testserver.RedisClient(t, s)
	}
	return nodes
}

func (n redisNodes) says(ctx context.Context, text string) func(*testserver.Server) bool {
	return func(s *testserver.Server) bool { return strings.Contains(n[s].Info(ctx, "replication").Val(), text) }
}

func (n redisNodes) primaries(ctx context.Context, servers []*testserver.Server) []*testserver.Server {
	return slices.DeleteFunc(slices.Clone(servers), n.says(ctx, "master_link_status:up"))
}

// newRedisTopology does not count tombstones, which outlast the run and then expire.
func newRedisTopology(url string, client redis.UniversalClient, nodes redisNodes) topology {
	on := newTopology(harness.Redis(url, client))
	on.leftovers = func(ctx context.Context) (stored int, err error) {
		for _, node := range nodes {
			keys, err := node.Keys(ctx, "*").Result()
			if err != nil {
				return 0, err
			}
			for _, key := range keys {
				if !strings.HasSuffix(key, "}:sequence") && !strings.HasSuffix(key, "}:holds") && !strings.Contains(key, "}:withdrawn:") {
					stored++
				}
			}
		}
		return stored, nil
	}
	return on
}

func redisSentinel(t *testing.T) topology {
	group := testserver.RedisSentinel(t, "--appendonly", "yes")
	ctx, nodes, sentinels := t.Context(), connectTo(t, group.Nodes), connectTo(t, group.Sentinels)
	client := redis.NewFailoverClient(&redis.FailoverOptions{MasterName: testserver.SentinelMaster, SentinelAddrs: strings.Split(testserver.Hosts(group.Sentinels), ",")})
	t.Cleanup(func() { _ = client.Close() })
	on := newRedisTopology(group.URL(), client, nodes)
	on.direct = map[string]string{}
	for _, node := range group.Nodes {
		on.direct[node.PeerAddress] = node.Address
	}
	on.healthy = func(ctx context.Context) bool {
		primaries := nodes.primaries(ctx, group.Nodes)
		return len(primaries) == 1 && all(group.Sentinels, func(s *testserver.Server) bool {
			return hasLine(sentinels[s].Info(ctx, "sentinel").Val(), "status=ok,address="+primaries[0].PeerAddress)
		})
	}
	on.serverFaults = append(commonFaults(group.Nodes, func() *testserver.Server { return find(group.Nodes, nodes.says(ctx, "role:master")) }),
		func(*run) fault {
			return fault{kind: "failover", target: "by a Sentinel", inject: func() func() {
				locktest.Eventually(t, "the failover starts", func() bool {
					return sentinels[group.Sentinels[0]].Do(ctx, "sentinel", "failover", testserver.SentinelMaster).Err() == nil
				})
				// Another Sentinel may undo the promotion, so only the attempt is sure to end.
				return func() {
					locktest.Eventually(t, "the failover ends", func() bool {
						state, err := sentinels[group.Sentinels[0]].Do(ctx, "sentinel", "master", testserver.SentinelMaster).Result()
						return err == nil && !strings.Contains(fmt.Sprint(state), "failover_in_progress")
					})
				}
			}}
		},
		nodes.flush(t, func(*run) *testserver.Server { return nodes.primaries(ctx, group.Nodes)[0] }),
		func(*run) fault {
			primary := nodes.primaries(ctx, group.Nodes)[0]
			return fault{kind: "failover to a replica that is behind", target: primary.Address, inject: func() func() {
				primary.Peers.Blackhole()
				time.Sleep(on.TTL / 4)
				primary.Kill()
				locktest.Eventually(t, "a promotion", func() bool { return find(group.Nodes, nodes.says(ctx, "role:master")) != nil })
				return func() { primary.Peers.Heal(); primary.Start(); primary.AwaitReady() }
			}}
		})
	return on
}

func (n redisNodes) flush(t *testing.T, choose func(*run) *testserver.Server) func(*run) fault {
	return func(r *run) fault {
		victim := choose(r)
		return fault{kind: "flush", target: victim.Address, inject: func() func() {
			locktest.Must(t, n[victim].FlushAll(t.Context()).Err())
			return func() {}
		}}
	}
}

// forgetting returns the faults in which one of servers, which have no log, loses holds.
func (n redisNodes) forgetting(t *testing.T, servers []*testserver.Server, ttl time.Duration) []func(*run) fault {
	ctx, choose := t.Context(), func(r *run) *testserver.Server { return servers[r.random.IntN(len(servers))] }
	faults := []func(*run) fault{n.flush(t, choose)}
	for _, from := range []string{"empty", "from a snapshot"} {
		faults = append(faults, func(r *run) fault {
			victim := choose(r)
			return fault{kind: "server restart " + from, target: victim.Address, inject: func() func() {
				if from == "empty" {
					dir := locktest.Succeeds(n[victim].ConfigGet(ctx, "dir").Result())(t)["dir"]
					locktest.Must(t, os.RemoveAll(filepath.Join(dir, "dump.rdb")))
				} else {
					locktest.Must(t, n[victim].Save(ctx).Err())
					time.Sleep(ttl / 4) // so that the snapshot lacks the latest holds
				}
				victim.Restart()
				return func() {}
			}}
		})
	}
	return faults
}

func redisAlone(t *testing.T) topology {
	servers := []*testserver.Server{testserver.Redis(t, "--maxmemory", "4mb")}
	ctx, nodes := t.Context(), connectTo(t, servers)
	admin := nodes[servers[0]]
	on := newRedisTopology("redis://"+servers[0].Address, admin, nodes)
	on.serverFaults = append(commonFaults(servers, func() *testserver.Server { return nil }), nodes.forgetting(t, servers, on.TTL)...)
	for _, policy := range []string{"volatile-ttl", "allkeys-random"} {
		on.serverFaults = append(on.serverFaults, func(*run) fault {
			return fault{kind: "eviction", target: policy, inject: func() func() {
				locktest.Must(t, admin.ConfigSet(ctx, "maxmemory-policy", policy).Err())
				var cache []string
				for i := range 500 {
					cache = append(cache, fmt.Sprint("cache:", i))
					admin.Set(ctx, cache[i], strings.Repeat("x", 16<<10), time.Hour) // it may find the memory full
				}
				return func() {
					locktest.Must(t, errors.Join(admin.Del(ctx, cache...).Err(), admin.ConfigSet(ctx, "maxmemory-policy", "noeviction").Err()))
				}
			}}
		})
	}
	return on
}

func redisQuorum(t *testing.T) topology {
	servers := []*testserver.Server{testserver.Redis(t), testserver.Redis(t), testserver.Redis(t)}
	nodes := connectTo(t, servers)
	on := newRedisTopology("", nodes[servers[0]], nodes)
	on.Harness = harness.Quorum(t, servers, "")
	on.serverFaults = append(commonFaults(servers, func() *testserver.Server { return nil }), nodes.forgetting(t, servers, on.TTL)...)
	return on
}

func redisCluster(t *testing.T) topology {
	servers := testserver.RedisCluster(t, "--appendonly", "yes", "--cluster-allow-replica-migration", "no")
	ctx, nodes := t.Context(), connectTo(t, servers)
	client := redis.NewClusterClient(&redis.ClusterOptions{Addrs: strings.Split(testserver.Hosts(servers), ",")})
	t.Cleanup(func() { _ = client.Close() })
	slot := int(client.ClusterKeySlot(ctx, "distlock:"+slowName).Val())
	shard := func() (members []*testserver.Server) { // the slot's primary first
		for _, owned := range locktest.Succeeds(nodes[servers[0]].ClusterShards(ctx).Result())(t) {
			if !slices.ContainsFunc(owned.Slots, func(r redis.SlotRange) bool { return r.Start <= int64(slot) && int64(slot) <= r.End }) {
				continue
			}
			for _, node := range owned.Nodes {
				members = append(members, find(servers, func(s *testserver.Server) bool { return s.Address == fmt.Sprint(node.IP, ":", node.Port) }))
				if node.Role == "master" {
					slices.Reverse(members)
				}
			}
		}
		return members
	}

	on := newRedisTopology("redis+cluster://"+testserver.Hosts(servers), client, nodes)
	on.healthy = func(ctx context.Context) bool {
		primaries := nodes.primaries(ctx, servers)
		return len(primaries) == 3 && all(servers, func(s *testserver.Server) bool {
			view := nodes[s].ClusterNodes(ctx).Val()
			return !strings.Contains(view, "fail") && all(primaries, func(p *testserver.Server) bool { return hasLine(view, p.Address, "master") })
		}) && len(shard()) == 2
	}
	on.serverFaults = append(commonFaults(servers, func() *testserver.Server { return shard()[0] }),
		nodes.flush(t, func(*run) *testserver.Server { return shard()[0] }),
		func(*run) fault {
			replica := shard()[1]
			// The primary stops its clients until the replica has caught up, so nothing may be lost.
			return fault{kind: "failover", target: replica.Address, inject: func() func() {
				locktest.Must(t, nodes[replica].ClusterFailover(ctx).Err())
				return func() { locktest.Eventually(t, "the failover ends", func() bool { return shard()[0] == replica }) }
			}}
		},
		func(r *run) fault {
			source, primaries := shard()[0], nodes.primaries(ctx, servers)
			target := primaries[(slices.Index(primaries, source)+1+r.random.IntN(2))%len(primaries)]
			return fault{kind: "slot move", target: target.Address, inject: func() func() { return nodes.moveSlot(t, slot, source, target, primaries) }}
		})
	return on
}

// moveSlot leaves the slot half moved, and returns how to finish.
func (n redisNodes) moveSlot(t *testing.T, slot int, source, target *testserver.Server, primaries []*testserver.Server) (finish func()) {
	ctx, targetID := t.Context(), n[target].ClusterMyID(t.Context()).Val()
	host, port, _ := net.SplitHostPort(target.Address)
	moveOneKey := func() (moved bool) {
		keys := locktest.Succeeds(n[source].ClusterGetKeysInSlot(ctx, slot, 1).Result())(t)
		for _, key := range keys {
			locktest.Must(t, n[source].Migrate(ctx, host, port, key, 0, 5*time.Second).Err())
		}
		return len(keys) > 0
	}
	locktest.Must(t, n[target].Do(ctx, "cluster", "setslot", slot, "importing", n[source].ClusterMyID(ctx).Val()).Err())
	locktest.Must(t, n[source].Do(ctx, "cluster", "setslot", slot, "migrating", targetID).Err())
	moveOneKey()
	moveOneKey()
	return func() {
		for moveOneKey() {
		}
		for _, primary := range append([]*testserver.Server{target}, primaries...) {
			locktest.Must(t, n[primary].Do(ctx, "cluster", "setslot", slot, "node", targetID).Err())
		}
	}
}
