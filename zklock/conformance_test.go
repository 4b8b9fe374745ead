package zklock_test

import (
	"testing"

	"github.com/go-zookeeper/zk"

	"github.com/distlock/distlock/conformance"
	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	_ "github.com/distlock/distlock/zklock"
)

func TestConformance(t *testing.T) {
	server := testserver.ZooKeeper(t)
	conformance.Run(t, harness.ZooKeeper("zk://"+server.Address, "", testserver.ZooKeeperClient(t, server)))
}

func TestLongAdapted(t *testing.T) {
	server := testserver.ZooKeeper(t)
	conformance.RunAdapted(t, harness.ZooKeeper("zk://"+server.Address, "", testserver.ZooKeeperClient(t, server)))
}

func TestTopologyEnsemble(t *testing.T) {
	servers := testserver.ZooKeeperEnsemble(t)
	conformance.Run(t, harness.ZooKeeper("zookeeper://"+testserver.Hosts(servers)+"/a/b", "/a/b", testserver.ZooKeeperClient(t, servers...)))
}

func TestTopologyLimitedUserOverTLS(t *testing.T) {
	certs := testserver.NewCertificates(t)
	server, secure := testserver.ZooKeeperTLS(t, certs)
	url := "zks://app:" + locktest.Secret + "@" + secure + "/app?acl=creator&" + certs.Params()
	conformance.Run(t, harness.ZooKeeper(url, "/app", restrict(t, server)))
}

// restrict closes the root, gives /app to the user app alone, and returns a client of that user.
func restrict(t *testing.T, server *testserver.Server) *zk.Conn {
	t.Helper()
	client := testserver.ZooKeeperClient(t, server)
	locktest.Succeeds(client.Create("/app", nil, 0, zk.DigestACL(zk.PermCreate|zk.PermRead|zk.PermDelete, "app", locktest.Secret)))(t)
	locktest.Succeeds(client.SetACL("/", zk.DigestACL(zk.PermAll, "admin", "another"), -1))(t)
	locktest.Must(t, client.AddAuth("digest", []byte("app:"+locktest.Secret)))
	return client
}
