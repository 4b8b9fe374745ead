package pglock_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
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
