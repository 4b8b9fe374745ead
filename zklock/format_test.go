package zklock_test

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/zklock"
)

func storesAHold(t *testing.T, server *testserver.Server) {
	client := testserver.ZooKeeperClient(t, server)
	locker := locktest.Succeeds(zklock.New(t.Context(), zklock.Config{Servers: []string{server.Address}, Chroot: "/hold"}))(t)
	defer func() { _ = locker.Close() }()
	lease := locktest.Lock(t, locker, "orders/42 é")
	const parent = "/hold/distlock/orders%2F42%20%C3%A9"
	children, stat, err := client.Children(parent)
	locktest.Must(t, err)
	data, node, err := client.Get(parent + "/" + children[0])
	locktest.Must(t, err)
	if !regexp.MustCompile(`^_c_[0-9a-f]{32}-lock-0000000000 `+harness.ExclusivePattern+`$`).MatchString(children[0]+" "+string(data)) || node.EphemeralOwner == 0 {
		t.Errorf("%q has %s", children, data)
	}
	added, _, _ := client.Get("/hold/distlock/!tokens")
	marker, _, _ := client.Get("/hold/distlock/!marker")
	locktest.Matches(t, []string{string(marker)}, `\{"epoch":"[0-9a-f]+","count":1,.*\}`)
	if offset := locktest.Succeeds(strconv.ParseInt(string(added), 10, 64))(t); lease.Token() != (stat.Pzxid+offset)*64 {
		t.Errorf("token %d from zxid %d", lease.Token(), stat.Pzxid)
	}
}

func storesSharersAndResults(t *testing.T, server *testserver.Server) {
	client := testserver.ZooKeeperClient(t, server)
	var leaves func(node string) []string
	leaves = func(node string) (found []string) {
		children, _, _ := client.Children(node) // an empty container may be reaped meanwhile
		for _, child := range slices.Sorted(slices.Values(children)) {
			found = append(found, leaves(node+"/"+child)...)
		}
		if data, stat, _ := client.Get(node); len(data) > 0 && stat.EphemeralOwner == 0 {
			return []string{fmt.Sprintf("%s %x", node, data)}
		} else if len(data) > 0 {
			return []string{fmt.Sprintf("%s %s", node, data)}
		}
		return found
	}
	locktest.StoreOneOfEach(t, locktest.Open(t, "zk://"+server.Address), func() {
		locktest.Eventually(t, "the sequence is noted", func() bool { return strings.Contains(leaves("/distlock/!once:running")[0], "sequence") })
		locktest.Matches(t, slices.DeleteFunc(leaves("/distlock"), regexp.MustCompile(`^/distlock/!(marker|tokens) `).MatchString),
			`/distlock/!once:running/_c_[0-9a-f]{32}-lock-0000000000 `+harness.ExclusivePattern,
			`/distlock/!results/91/9146d621f5d4abd2105c65613a09b349ba7ab3a2520a3aecb968bd6d5b5428ea `+harness.SealedPattern,
			`/distlock/permit/_c_[0-9a-f]{32}-s3\.lock-0000000000 `+harness.PermitPattern,
			`/distlock/reader/_c_[0-9a-f]{32}-s\.lock-0000000000 `+harness.ReaderPattern)
	})
}

func showsHeldSince(t *testing.T, server *testserver.Server) {
	locktest.HeldSinceLeavesOutTheWait(t, "zk://"+server.Address+"/held")
}
