package pglock_test

import (
	"context"
	"net"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

// openByName returns a Locker whose new connections go to from until move is
// called, and afterwards to to. Those that are open stay open.
func openByName(t *testing.T, from, to *testserver.Server, params string) (locker *distlock.Locker, move func()) {
	var target atomic.Pointer[testserver.Server]
	target.Store(from)
	return locktest.Open(t, testserver.PostgresURL(from.Address)+params, distlock.WithSetting(func(config *driver.Config) {
		config.Dial = func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, target.Load().Address)
		}
	})), func() { target.Store(to) }
}

func TestSwitchoverBehindOneName(t *testing.T) {
	t.Parallel()
	old, promoted := testserver.PostgresPrimary(t), testserver.Postgres(t)
	pooler := testserver.PgBouncer(t, old, "transaction", 10)
	admin := testserver.PostgresPool(t, old)
	setReadOnly := func(t *testing.T, value string) {
		exec(t, admin, "ALTER SYSTEM SET default_transaction_read_only = "+value)
		exec(t, admin, "SELECT pg_reload_conf()")
		admin.Reset() // The server signals its backends one by one, and starts a new one only after the last.
		shows(t, admin, "SHOW default_transaction_read_only", value)
	}

	// follows gives each kind of call a Locker of its own, so that none learns of the switchover from another.
	follows := func(t *testing.T, from *testserver.Server, params string, retire func()) {
		params += "&ttl=3s&lock_delay=0s&prefix=" + t.Name()
		var moves []func()
		open := func() *distlock.Locker {
			locker, move := openByName(t, from, promoted, params)
			moves = append(moves, move)
			gives(t, locker, "warm", "up", "up")
			return locker
		}
		holder, locker, reader, repeater, inspector := open(), open(), open(), open(), open()
		held := locktest.Lock(t, holder, "old")
		fresh := locktest.Open(t, testserver.PostgresURL(promoted.Address)+params)
		locktest.Lock(t, fresh, "new")
		gives(t, fresh, "charge", "first", "first")

		for _, move := range moves {
			move()
		}
		retire()
		if lease, err := reader.RWMutex("new").TryRLock(t.Context()); err == nil {
			t.Errorf("a reader got in beside the new primary's writer: %v", lease)
		}
		if token := locktest.Lock(t, locker, "job").Token(); token <= held.Token() {
			t.Errorf("token %d came after %d", token, held.Token())
		}
		locktest.Refused(t, fresh, "job")
		// Without the lock, the read of a result has to notice for itself.
		if stored, err := repeater.Driver().Info().Results.Load(t.Context(), "charge"); stored.Value == nil && err == nil {
			t.Error("a result was looked for on the old primary")
		}
		gives(t, repeater, "charge", "again", "first")
		locktest.Eventually(t, "inspection answers", func() bool {
			line, err := inspector.Inspect(t.Context(), "new")
			if err == nil && len(line.Holders) != 1 {
				t.Fatalf("the old primary was inspected: %+v", line)
			}
			return err == nil
		})
		if listed := names(t, inspector); !slices.Contains(listed, "new") || slices.Contains(listed, "old") {
			t.Errorf("listed %q", listed)
		}
		locktest.Lost(t, held, locktest.Timeout)
	}

	for name, way := range map[string]struct {
		from   *testserver.Server
		params string
	}{
		"advisory": {old, ""}, "pooled": {pooler, "&mode=row"},
	} {
		t.Run("ReadOnly/"+name, func(t *testing.T) {
			defer setReadOnly(t, "off")
			follows(t, way.from, way.params, func() { setReadOnly(t, "on") })
		})
	}
	t.Run("StillWritable", func(t *testing.T) {
		inBothModes(t, "&ttl=3s&lock_delay=0s", func(t *testing.T, params string) {
			locker, move := openByName(t, old, promoted, params+"&prefix="+t.Name())
			fresh := locktest.Open(t, testserver.PostgresURL(promoted.Address)+params+"&prefix="+t.Name())
			held := locktest.Lock(t, locker, "old")
			locktest.Lock(t, fresh, "new")
			move()
			exec(t, admin, "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE query ~ '^CALL distlock|EXECUTE distlock' AND pid <> pg_backend_pid()") // so that it connects again
			locktest.Refused(t, locker, "new")
			locktest.Lost(t, held, locktest.Timeout)
		})
	})
	// A demotion takes a restart, which only a pooler's connections outlive.
	t.Run("Demoted", func(t *testing.T) {
		follows(t, pooler, "&mode=row", func() {
			exec(t, admin, `DO $$ BEGIN EXECUTE format('COPY (SELECT WHERE false) TO %L', current_setting('data_directory') || '/standby.signal'); END $$`)
			old.Restart()
			pooler.AwaitReady()
		})
	})
}
