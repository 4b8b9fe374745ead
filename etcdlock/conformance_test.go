package etcdlock_test

import (
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/distlock/distlock/conformance"
	_ "github.com/distlock/distlock/etcdlock"
	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

func TestConformance(t *testing.T) {
	server := testserver.Etcd(t)
	conformance.Run(t, harness.Etcd("etcd://"+server.Address, testserver.EtcdClient(t, server)))
}

func TestLongAdapted(t *testing.T) {
	server := testserver.Etcd(t)
	conformance.RunAdapted(t, harness.Etcd("etcd://"+server.Address, testserver.EtcdClient(t, server)))
}

func TestTopologyThreeMembers(t *testing.T) { runOnCluster(t, testserver.SystemEtcd) }

func TestTopologyThreeMembersOfTheNewestRelease(t *testing.T) {
	runOnCluster(t, testserver.NewestEtcd(t))
}

func runOnCluster(t *testing.T, binary string) {
	members := testserver.EtcdCluster(t, binary)
	conformance.Run(t, harness.Etcd("etcd://"+testserver.Hosts(members), testserver.EtcdClient(t, members...)))
}

func TestTopologyLimitedUserOverTLS(t *testing.T) {
	certs := testserver.NewCertificates(t)
	server, secure := testserver.EtcdTLS(t, certs)
	root := enableAuth(t, server, "t", "distlock/")
	conformance.Run(t, harness.Etcd("etcds://app:"+locktest.Secret+"@"+secure+"?"+certs.Params(), root))
}

// enableAuth gives the user app the keys that start with prefixes, and returns a client of root.
func enableAuth(t *testing.T, server *testserver.Server, prefixes ...string) *clientv3.Client {
	t.Helper()
	ctx, client := t.Context(), testserver.EtcdClient(t, server)
	for _, user := range []string{"root", "app"} {
		locktest.Succeeds(client.UserAdd(ctx, user, locktest.Secret))(t)
		locktest.Succeeds(client.RoleAdd(ctx, user))(t)
		locktest.Succeeds(client.UserGrantRole(ctx, user, user))(t)
	}
	for _, prefix := range prefixes {
		locktest.Succeeds(client.RoleGrantPermission(ctx, "app", prefix, clientv3.GetPrefixRangeEnd(prefix), clientv3.PermissionType(clientv3.PermReadWrite)))(t)
	}
	locktest.Succeeds(client.AuthEnable(ctx))(t)
	root := locktest.Succeeds(clientv3.New(clientv3.Config{
		Endpoints: []string{server.Address}, Username: "root", Password: locktest.Secret, Logger: zap.NewNop(),
	}))(t)
	t.Cleanup(func() { _ = root.Close() })
	return root
}
