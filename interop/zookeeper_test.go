package interop

import (
	"context"
	"os/exec"
	"testing"

	"github.com/go-zookeeper/zk"

	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	_ "github.com/distlock/distlock/zklock"
)

func TestZooKeeper(t *testing.T) {
	t.Parallel()
	server := testserver.ZooKeeper(t)
	client, locker := testserver.ZooKeeperClient(t, server), locktest.Open(t, "zk://"+server.Address+"?prefix=")
	classes := t.TempDir()
	classPath := classes
	for _, jar := range []string{"curator-recipes", "curator-framework", "curator-client", "zookeeper", "guava", "slf4j-nop"} {
		classPath += ":/usr/share/java/" + jar + ".jar"
	}
	if output, err := exec.Command("javac", "-cp", classPath, "-d", classes, "testdata/Hold.java").CombinedOutput(); err != nil {
		testserver.Missing(t, "a Java compiler or Curator ("+string(output)+")")
	}
	for name, old := range map[string]oldClient{
		"zk.Lock": func(context.Context) (func() error, error) {
			lock := zk.NewLock(client, "/locks/orders", zk.WorldACL(zk.PermAll))
			return lock.Unlock, lock.Lock()
		},
		"Curator": program("", "java", "-XX:TieredStopAtLevel=1", "-cp", classPath, "Hold", server.Address, "/locks/orders"),
	} {
		t.Run(name, func(t *testing.T) { excludeEachOther(t, old, locker, "/locks/orders") })
	}
}
