package all_test

import (
	"testing"

	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

// The current release adds a marker and raises tokens while the last one is running.
func TestLongRollingUpgrade(t *testing.T) {
	for _, name := range []string{"redis", "etcd", "zookeeper"} {
		t.Run(name, func(t *testing.T) {
			locktest.ExcludesTheLastRelease(t, testserver.Root(), harness.Stores()[name](t).URL, true)
		})
	}
}
