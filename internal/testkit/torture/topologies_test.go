package torture

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/conformance"
	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

// A topology is a running store, and what can go wrong with it.
type topology struct {
	conformance.Harness
	direct       map[string]string
	serverFaults []func(*run) fault
	// healthy reports whether the store could take another fault.
	healthy   func(context.Context) bool
	leftovers func(context.Context) (int, error)
	// faults, if it is not 0, replaces the flag's number.
	faults int
}

// A fault is ready to be injected.
type fault struct {
	kind, target string
	pid          int
	inject       func() (heal func())
}

func newTopology(h conformance.Harness) topology {
	return topology{
		Harness: h, healthy: func(context.Context) bool { return true },
		leftovers: func(ctx context.Context) (int, error) { return h.Stored(ctx, "distlock") },
	}
}

// The topologies of one batch run at the same time. More would overload two cores, and starve the stores that have elections.
var batches = []map[string]func(*testing.T) topology{{
	"redis-alone":    redisAlone,
	"redis-sentinel": redisSentinel,
	"redis-cluster":  redisCluster,
	"redis-quorum":   redisQuorum,
	"move":           move,
}, {
	"etcd-system": func(t *testing.T) topology { return etcd(t, testserver.SystemEtcd) },
	"etcd-newest": func(t *testing.T) topology { return etcd(t, testserver.NewestEtcd(t)) },
	"zookeeper":   zooKeeper,
	"mysql-lease": func(t *testing.T) topology { return mySQL(t, "lease") },
}, {
	"postgres-advisory": func(t *testing.T) topology { return postgres(t, "advisory") },
	"postgres-row":      func(t *testing.T) topology { return postgres(t, "row") },
	"postgres-lease":    func(t *testing.T) topology { return postgres(t, "lease") },
	"mysql-named":       func(t *testing.T) topology { return mySQL(t, "named") },
	"mysql-row":         func(t *testing.T) topology { return mySQL(t, "row") },
}}

const (
	killServer     = "server kill"
	freezeServer   = "server freeze"
	isolateServer  = "server cut off from peers"
	hideServer     = "server cut off from clients"
	changeOfLeader = "change of leader"
)

// commonFaults hit the leader at least half of the time.
func commonFaults(servers []*testserver.Server, leader func() *testserver.Server) (faults []func(*run) fault) {
	for _, kind := range []string{killServer, freezeServer, isolateServer, hideServer} {
		if kind == isolateServer && servers[0].Peers == nil {
			continue
		}
		faults = append(faults, func(r *run) fault {
			victim := servers[r.random.IntN(len(servers))]
			if current := leader(); r.random.IntN(2) == 0 && current != nil {
				victim = current
			}
			return fault{kind: kind, target: victim.Address, inject: func() func() {
				switch kind {
				case killServer:
					victim.Kill()
					return func() { victim.Start(); victim.AwaitReady() }
				case freezeServer:
					victim.Freeze()
					return victim.Thaw
				case isolateServer:
					victim.Peers.Blackhole()
					return victim.Peers.Heal
				}
				tellAll := func(verb string) {
					for _, p := range r.clients {
						r.tell(p, order{Verb: verb, Address: victim.Address})
					}
				}
				tellAll("blackhole")
				return func() { tellAll("heal") }
			}}
		})
	}
	return faults
}

// wipe brings a whole cluster back empty.
func wipe(servers []*testserver.Server, afterwards func()) func(*run) fault {
	return func(*run) fault {
		return fault{kind: "cluster restart empty", target: testserver.Hosts(servers), inject: func() func() {
			for _, step := range []func(*testserver.Server){(*testserver.Server).Kill, (*testserver.Server).Wipe, (*testserver.Server).Start, (*testserver.Server).AwaitReady} {
				for _, s := range servers {
					step(s)
				}
			}
			return afterwards
		}}
	}
}

func find(servers []*testserver.Server, matches func(*testserver.Server) bool) *testserver.Server {
	if i := slices.IndexFunc(servers, matches); i >= 0 {
		return servers[i]
	}
	return nil
}

func all(servers []*testserver.Server, matches func(*testserver.Server) bool) bool {
	return find(servers, func(s *testserver.Server) bool { return !matches(s) }) == nil
}

func etcd(t *testing.T, binary string) topology {
	members := testserver.EtcdCluster(t, binary)
	client := testserver.EtcdClient(t, members...)
	ids := func(s *testserver.Server) (own, leader uint64) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if status, err := client.Status(ctx, s.Address); err == nil {
			return status.Header.MemberId, status.Leader
		}
		return 0, 0
	}
	leader := func() *testserver.Server {
		return find(members, func(s *testserver.Server) bool { own, leader := ids(s); return own != 0 && own == leader })
	}
	on := newTopology(harness.Etcd("etcd://"+testserver.Hosts(members), client))
	on.healthy = func(context.Context) bool {
		return all(members, func(s *testserver.Server) bool { _, leader := ids(s); return leader != 0 })
	}
	for _, choose := range commonFaults(members, leader) {
		on.serverFaults = append(on.serverFaults, func(r *run) fault {
			for { // A paused leader can revoke live leases when it wakes, which is a bug in etcd.
				if f, current := choose(r), leader(); f.kind != freezeServer || current != nil && f.target != current.Address {
					return f
				}
			}
		})
	}
	on.serverFaults = append(on.serverFaults, wipe(members, func() {}), func(r *run) fault {
		var current *testserver.Server
		locktest.Eventually(t, "a leader", func() bool { current = leader(); return current != nil })
		successor := members[(slices.Index(members, current)+1+r.random.IntN(2))%len(members)]
		var id uint64
		locktest.Eventually(t, "the successor answers", func() bool { id, _ = ids(successor); return id != 0 })
		return fault{kind: changeOfLeader, target: successor.Address, inject: func() func() {
			locktest.Succeeds(testserver.EtcdClient(t, current).MoveLeader(locktest.Within(t, locktest.Timeout), id))(t)
			return func() {}
		}}
	})
	return on
}

func move(t *testing.T) topology {
	old := testserver.Redis(t, "--appendonly", "yes")
	from := newRedisTopology("redis://"+old.Address, testserver.RedisClient(t, old), connectTo(t, []*testserver.Server{old}))
	next := testserver.EtcdOf(t, testserver.NewestEtcd(t))
	to := newTopology(harness.Etcd("etcd://"+next.Address, testserver.EtcdClient(t, next)))
	on := newTopology(harness.Move(from.Harness, to.Harness))
	on.serverFaults = commonFaults([]*testserver.Server{old, next}, func() *testserver.Server { return nil })
	on.leftovers = func(ctx context.Context) (int, error) {
		inOld, oldErr := from.leftovers(ctx)
		inNew, newErr := to.leftovers(ctx)
		return inOld + inNew - 2, errors.Join(oldErr, newErr) // each store keeps its ID
	}
	return on
}

func zooKeeper(t *testing.T) topology {
	servers := testserver.ZooKeeperEnsemble(t)
	role := func(s *testserver.Server) string { role, _ := testserver.ZooKeeperRole(s.Address); return role }
	var current conformance.Harness
	connect := func() { // an emptied ensemble hangs up on a plain client for good
		current = harness.ZooKeeper("zk://"+testserver.Hosts(servers), "", testserver.ZooKeeperClient(t, servers...))
	}
	connect()
	on := newTopology(current)
	on.Claims = func(ctx context.Context, prefix, name string) (int, error) { return current.Claims(ctx, prefix, name) }
	on.leftovers = func(ctx context.Context) (int, error) { return current.Stored(ctx, "distlock") }
	on.healthy = func(context.Context) bool {
		return all(servers, func(s *testserver.Server) bool { return role(s) != "" })
	}
	on.serverFaults = append(commonFaults(servers, func() *testserver.Server {
		return find(servers, func(s *testserver.Server) bool { return role(s) == "leader" })
	}), wipe(servers, connect))
	return on
}

func sqlTopology(t *testing.T, h conformance.Harness) topology {
	on := newTopology(h)
	// Tombstones stay until a Locker sweeps them.
	sweeper := sync.OnceFunc(func() { locktest.Open(t, h.URL, distlock.WithTTL(h.TTL)) })
	on.leftovers = func(ctx context.Context) (int, error) { sweeper(); return h.Stored(ctx, "distlock") }
	return on
}

func postgres(t *testing.T, mode string) topology {
	primary := testserver.PostgresPrimary(t)
	pair := []*testserver.Server{primary, testserver.PostgresStandby(t, primary)} // the primary first
	url := testserver.PostgresURL(testserver.Hosts(pair))
	admin := locktest.Succeeds(pgxpool.New(context.Background(), url+"&target_session_attrs=primary"))(t)
	t.Cleanup(admin.Close)
	on := sqlTopology(t, harness.Postgres(url+"&mode="+mode, admin))
	on.healthy = func(ctx context.Context) bool {
		return admin.QueryRow(ctx, "SELECT FROM pg_stat_replication WHERE sync_state = 'sync'").Scan() == nil
	}
	on.serverFaults = append(commonFaults(pair, func() *testserver.Server { return pair[0] }), func(r *run) fault {
		lags := r.random.IntN(2) == 0
		return fault{kind: map[bool]string{false: "failover", true: "failover to a lagging standby"}[lags], target: pair[1].Address, inject: func() func() {
			if lags {
				locktest.Succeeds(admin.Exec(t.Context(), "ALTER SYSTEM SET synchronous_standby_names = ''"))(t)
				locktest.Succeeds(admin.Exec(t.Context(), "SELECT pg_reload_conf()"))(t)
				pair[1].Kill()
				time.Sleep(on.TTL / 2) // the writes that it misses
			}
			if pair[0].Kill(); lags {
				pair[1].Start()
				pair[1].AwaitReady()
			}
			testserver.PromotePostgres(t, pair[1])
			return func() { pair[0], pair[1] = pair[1], testserver.PostgresStandbyInPlaceOf(t, pair[1], pair[0]) }
		}}
	})
	return on
}

func hasLine(text string, words ...string) bool {
	return slices.ContainsFunc(strings.Split(text, "\n"), func(line string) bool {
		return !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(line, word) })
	})
}
