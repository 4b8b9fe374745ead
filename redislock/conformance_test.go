package redislock_test

import (
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock/conformance"
	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	_ "github.com/distlock/distlock/redislock"
)

func TestConformance(t *testing.T) {
	server := testserver.Redis(t)
	conformance.Run(t, harness.Redis("redis://"+server.Address, testserver.RedisClient(t, server)))
}

func TestLongAdapted(t *testing.T) {
	server := testserver.Redis(t)
	conformance.RunAdapted(t, harness.Redis("redis://"+server.Address, testserver.RedisClient(t, server)))
}

func TestTopologySentinel(t *testing.T) {
	group := testserver.RedisSentinel(t)
	conformance.Run(t, harness.Redis(group.URL()+"?replicas=1", testserver.RedisClient(t, group.Nodes[0])))
}

func TestTopologyCluster(t *testing.T) {
	nodes := testserver.RedisCluster(t)
	conformance.Run(t, harness.Redis("redis+cluster://"+testserver.Hosts(nodes), clusterClient(t, nodes)))
}

// The rights are those that docs/redis.md lists, on the suite's prefixes.
func TestTopologyLimitedUserOverTLS(t *testing.T) {
	certs := testserver.NewCertificates(t)
	server, secure := testserver.RedisTLS(t, certs)
	admin := testserver.RedisClient(t, server)
	addUser(t, admin, "+publish +subscribe &t* &distlock:*")
	conformance.Run(t, harness.Redis("rediss://app:"+locktest.Secret+"@"+secure+"?"+certs.Params(), admin))
}

func TestTopologyUserWithoutChannels(t *testing.T) {
	server := testserver.Redis(t)
	admin := testserver.RedisClient(t, server)
	addUser(t, admin, "")
	conformance.Run(t, harness.Redis("redis://app:"+locktest.Secret+"@"+server.Address, admin))
}

func addUser(t *testing.T, admin *redis.Client, more string) {
	t.Helper()
	rules := "on >" + locktest.Secret + " ~t* ~distlock:* +@connection +@scripting +@read +@write -@dangerous +time +info " + more
	locktest.Must(t, admin.ACLSetUser(t.Context(), "app", strings.Fields(rules)...).Err())
}

func clusterClient(t *testing.T, nodes []*testserver.Server) *redis.ClusterClient {
	client := redis.NewClusterClient(&redis.ClusterOptions{Addrs: strings.Split(testserver.Hosts(nodes), ",")})
	t.Cleanup(func() { _ = client.Close() })
	return client
}
