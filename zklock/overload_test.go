package zklock_test

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/internal/timing"
)

func unlockAll(t *testing.T, leases []*distlock.Lease) {
	t.Helper()
	var running sync.WaitGroup
	errs := make(chan error, len(leases))
	for _, lease := range leases {
		running.Go(func() {
			if err := lease.Unlock(t.Context()); err != nil {
				errs <- err
			}
		})
	}
	if running.Wait(); len(errs) > 0 {
		t.Fatalf("%d of %d holds failed, as in: %v", len(errs), len(leases), <-errs)
	}
}

// awaitCount waits until one of the server's counters has a value.
func awaitCount(t *testing.T, server *testserver.Server, counter string, want int) {
	t.Helper()
	line := fmt.Sprintf("zk_%s_count\t%d\n", counter, want)
	locktest.Eventually(t, line, func() bool { return strings.Contains(server.Ask("mntr"), line) })
}

func TestLongRestartUnderAThousandHoldsAndWaitersLosesNoHold(t *testing.T) {
	locktest.Timed(t, func(t *testing.T) {
		const names, ttl = 1000, 30 * time.Second
		server := testserver.ZooKeeper(t)
		locker, other := locktest.Open(t, "zk://"+server.Address, distlock.WithTTL(ttl)), locktest.Open(t, "zk://"+server.Address, distlock.WithTTL(ttl))
		ahead := locktest.GrantedAll(t, locktest.StartAll(t, other, "awaited-", names))
		waiters := locktest.StartAll(t, locker, "awaited-", names)
		held := locktest.GrantedAll(t, locktest.StartAll(t, locker, "held-", names))
		awaitCount(t, server, "ephemerals", 3*names)

		killed := time.Now()
		server.Kill()
		locktest.Lasts(t, held[0], time.Second) // The server takes about as long again to start.
		server.Start()
		server.AwaitReady()
		if outage := time.Since(killed); outage > ttl/3 {
			timing.Miss(t, "the restart took %v, which no holder need survive", outage)
		}
		locktest.Lasts(t, held[0], ttl*2/3-time.Since(killed)) // A hold that was not renewed has ended by then.
		unlockAll(t, append(held, ahead...))
		unlockAll(t, locktest.GrantedAll(t, waiters))
	})
}
