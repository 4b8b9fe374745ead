package pglock_test

import (
	"crypto/rand"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/internal/timing"
)

func TestCapNeverDeadlocksAndWaitersGetTheirTurn(t *testing.T) {
	t.Parallel()
	url := testserver.PostgresURL(testserver.Postgres(t).Address)
	inBothModes(t, url+"&max_locks=2&max_conns=2", func(t *testing.T, url string) { locktest.AtItsCap(t, locktest.Open(t, url)) })
}

func TestFleet(t *testing.T) {
	t.Parallel()
	locktest.FleetIsServed(t, testserver.PostgresURL(testserver.Postgres(t, "max_connections=100").Address))
}

func TestSecondConnectionIsMadeOnlyForLastingDemand(t *testing.T) {
	t.Parallel()
	server := testserver.Postgres(t)
	admin := testserver.PostgresPool(t, server)
	timing.Run(t, "Inspect", func(t *testing.T) {
		application := rand.Text()
		locker, link := locktest.OpenLinked(t, testserver.PostgresURL(server.Address)+"&application_name="+application)
		link.Delay(10 * time.Millisecond)
		connectionsAfterInspect := func() int { // Inspect sends two requests at once
			locktest.Succeeds(locker.Inspect(t.Context(), "job"))(t)
			return int(number(t, admin, "SELECT count(*) FROM pg_stat_activity WHERE application_name = '"+application+"'"))
		}
		for range 3 {
			if connections := connectionsAfterInspect(); connections != 2 { // one of them listens
				timing.Miss(t, "the Locker has %d connections", connections)
			}
		}
		locktest.Eventually(t, "the pool grows", func() bool { return connectionsAfterInspect() == 3 })
	})
}

func TestFullLockTableCostsNoHolderItsLock(t *testing.T) {
	t.Parallel()
	server := testserver.Postgres(t, "max_connections=10", "max_locks_per_transaction=10")
	admin := testserver.PostgresPool(t, server)
	locker := locktest.Open(t, testserver.PostgresURL(server.Address)+"&max_locks=100000")
	var leases []*distlock.Lease
	for {
		rw := locker.RWMutex(fmt.Sprint(len(leases)))
		lease, err := []lockFunc{rw.TryLock, rw.TryRLock}[len(leases)%2](t.Context())
		if errors.Is(err, distlock.ErrCapacity) && len(leases) < 100000 {
			break
		}
		locktest.Must(t, err)
		leases = append(leases, lease)
	}
	// A reader that fails to join another must leave that one's hold alone.
	if lease, err := locker.RWMutex("1").TryRLock(t.Context()); !errors.Is(err, distlock.ErrCapacity) {
		locktest.Must(t, err)
		leases = append(leases, lease)
	}
	for _, lease := range leases {
		locktest.Must(t, lease.Unlock(t.Context()))
	}
	locktest.Cycle(t, locker, "job")
	if left := number(t, admin, "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 1"); left != 0 {
		t.Errorf("%d locks are left", left)
	}
}
