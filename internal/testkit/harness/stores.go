package harness

import (
	"testing"

	"github.com/distlock/distlock/conformance"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

// A Store is one server of one backend.
type Store struct {
	// Its URL has parameters, so more can follow an ampersand.
	conformance.Harness
	Server *testserver.Server
}

// OnEachStore runs test on a new server of each backend that has one, all at once.
func OnEachStore(t *testing.T, test func(*testing.T, Store), zooKeeperSettings ...string) {
	tests := map[string]func(*testing.T){}
	for name, start := range Stores(zooKeeperSettings...) {
		tests[name] = func(t *testing.T) { test(t, start(t)) }
	}
	locktest.Together(t, tests)
}

// Stores says how to start each.
func Stores(zooKeeperSettings ...string) map[string]func(*testing.T) Store {
	postgres := func(mode string) func(*testing.T) Store {
		return func(t *testing.T) Store {
			server := testserver.Postgres(t)
			return Store{Postgres(testserver.PostgresURL(server.Address)+"&mode="+mode, testserver.PostgresPool(t, server)), server}
		}
	}
	return map[string]func(*testing.T) Store{
		"redis": func(t *testing.T) Store {
			server := testserver.Redis(t)
			return Store{Redis("redis://"+server.Address+"?", testserver.RedisClient(t, server)), server}
		},
		"etcd": func(t *testing.T) Store {
			server := testserver.Etcd(t)
			return Store{Etcd("etcd://"+server.Address+"?", testserver.EtcdClient(t, server)), server}
		},
		"zookeeper": func(t *testing.T) Store {
			server := testserver.ZooKeeper(t, zooKeeperSettings...)
			return Store{ZooKeeper("zk://"+server.Address+"?", "", testserver.ZooKeeperClient(t, server)), server}
		},
		"advisory": postgres("advisory"),
		"row":      postgres("row"),
		"lease":    postgres("lease"),
	}
}
