package pglock_test

import (
	"context"
	"errors"
	"net"
	"testing"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/pglock"
)

func TestLazyLocker(t *testing.T) {
	t.Parallel()
	server := testserver.Postgres(t)
	admin, direct := testserver.PostgresPool(t, server), testserver.PostgresURL(server.Address)+"&connect=lazy"
	_ = locktest.OpenFails(t, direct+"&mode=lease&prefix=", "empty prefix")

	inEveryMode(t, direct, func(t *testing.T, url string) {
		down := locktest.Open(t, url, distlock.WithSetting(func(config *driver.Config) {
			config.Dial = func(context.Context, string, string) (net.Conn, error) { return nil, errors.New("down") }
		}))
		if err := down.Ping(t.Context()); !errors.Is(err, distlock.ErrUnavailable) {
			t.Errorf("Ping of a store that is down: %v", err)
		}
		locker := locktest.Open(t, url)
		assumed := locker.Guarantees()
		locktest.Must(t, locker.Ping(t.Context()))
		if assumed.Quiet = true; assumed != locker.Guarantees() {
			t.Errorf("the guarantees were %+v, and are %+v", assumed, locker.Guarantees())
		}

		locktest.UnlockAtClose(locktest.Succeeds(locker.Mutex("job", distlock.WithLabel("holder")).Lock(t.Context()))(t))
		start(t.Context(), locker.RWMutex("job", distlock.WithLabel("waiter")).RLock)
		locktest.Claims(t, harness.Postgres(url, admin).Claims, "job", 2)
		if line := inspect(t, locker, "job"); line.Holders[0].Owner != "holder" || line.Waiters[0].Owner != "waiter" {
			t.Errorf("the labels do not show: %+v", line)
		}
	})

	t.Run("PingNeedsNoValidName", func(t *testing.T) {
		inBothModes(t, direct, func(t *testing.T, url string) {
			locktest.Must(t, locktest.Open(t, url+"&prefix=").Ping(t.Context()))
			locktest.Must(t, locktest.Open(t, url, pglock.WithKeys(func(string) (int64, error) { return 0, errors.New("unknown") })).Ping(t.Context()))
		})
	})

	t.Run("LockTxConnects", func(t *testing.T) {
		locker := locktest.Succeeds(pglock.New(t.Context(), admin, distlock.WithLazyConnect()))(t)
		defer func() { _ = locker.Close() }()
		tx := locktest.Succeeds(admin.Begin(t.Context()))(t)
		defer func() { _ = tx.Rollback(t.Context()) }()
		if locker.Driver() != nil {
			t.Fatal("the Locker has connected already")
		}
		locktest.Must(t, pglock.LockTx(t.Context(), locker, tx, "job"))
		locktest.Refused(t, locker, "job")
	})
}
