//go:build unix

package main

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

func TestOnFilesAndRedis(t *testing.T) {
	t.Parallel()
	for _, url := range []string{"redis://" + testserver.Redis(t).Address + "?", "file://" + t.TempDir() + "?"} {
		onCallWalk(newUser(t, url))
		twentyIncrements(newUser(t, url))
		newUser(t, url).gives(`for i in 1 2 3; do distlock run --once-per 9999d report -- echo ran || echo "status $?" & done; wait`, 0, "ran\n")
	}
}

func TestLongOnEachStore(t *testing.T) {
	check := func(t *testing.T, url string) {
		onCallWalk(newUser(t, url))
		finds(t, url, 0, "ok", "taken and released")
		if strings.HasPrefix(url, "zk:") {
			finds(t, url+"&ttl=2m", 1, "warning", "maxSessionTimeout", "granted=1m0s")
		}
	}
	check(t, testserver.MySQLURL(testserver.MySQL(t).Address))
	harness.OnEachStore(t, func(t *testing.T, store harness.Store) { check(t, store.URL) })
}

func twentyIncrements(u *user) {
	u.gives(`echo 0 >count
		for i in $(seq 20); do
			distlock run counter -- sh -c 'n=$(cat count); sleep 0.02; echo $((n + 1)) >count' || echo "status $?" &
		done
		wait; cat count`, 0, "20\n")
}

// onCallWalk types the README's commands.
func onCallWalk(u *user) {
	u.url += "&ttl=6s"
	holder := u.start(`distlock run nightly-report -- sh -c 'echo "$DISTLOCK_TOKEN inside"; sleep 100; :'`).prints("inside")
	waiter := u.start("distlock run nightly-report -- printenv DISTLOCK_TOKEN")
	u.awaitWaiter("nightly-report")
	host, pid := locktest.Succeeds(os.Hostname())(u.T), fmt.Sprint(holder.Process.Pid)

	u.printsRow("distlock ls", "nightly-report", host, pid)
	u.printsRow("distlock show nightly-report", "holds", host, pid)
	u.printsRow("distlock show nightly-report", "waits", host, fmt.Sprint(waiter.Process.Pid))
	if !waiter.running() || !holder.running() {
		u.Fatal("the holder is not stuck, or the waiter does not wait")
	}
	u.login("distlock break nightly-report").sees(pid, "[y/N]").types("y\n").sees("broke the hold").exits(0)

	var earlier, later int64
	if _, err := fmt.Sscan(waiter.exits(0).output()+holder.exits(75, "lock lost").output(), &later, &earlier); err != nil || later <= earlier {
		u.Errorf("token %d came after %d: %v", later, earlier, err)
	}
	u.run("distlock show nightly-report", 0, "is free")
}

func (u *user) printsRow(command string, cells ...string) {
	u.Helper()
	for row := range strings.Lines(u.run(command, 0).output()) {
		if !slices.ContainsFunc(cells, func(cell string) bool { return !slices.Contains(strings.Fields(row), cell) }) {
			return
		}
	}
	u.Errorf("%s has no row with %q", command, cells)
}
