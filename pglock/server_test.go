package pglock_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/once"
	"github.com/distlock/distlock/pglock"
)

func TestRowModeLocksARowThatPlainSQLCanLockToo(t *testing.T) {
	t.Parallel()
	server := testserver.Postgres(t)
	admin := testserver.PostgresPool(t, server)
	locker := locktest.Open(t, testserver.PostgresURL(server.Address)+"&mode=row&prefix=")
	exec(t, admin, "INSERT INTO distlock_rows VALUES (42)")
	tx := locktest.Succeeds(admin.Begin(t.Context()))(t)
	defer func() { _ = tx.Rollback(context.Background()) }()
	locktest.Succeeds(tx.Exec(t.Context(), "SELECT FROM distlock_rows WHERE key = 42 FOR UPDATE"))(t)
	locktest.Refused(t, locker, "42")
	waiter := locktest.Start(t.Context(), locker, "42")
	locktest.Must(t, tx.Commit(t.Context()))
	locktest.Granted(t, waiter, locktest.Timeout)
	if _, err := admin.Exec(t.Context(), "SELECT FROM distlock_rows WHERE key = 42 FOR UPDATE NOWAIT"); err == nil {
		t.Error("the row is not locked")
	}
}

func TestNamesWithOneKeyAreOneLock(t *testing.T) {
	t.Parallel()
	url := testserver.PostgresURL(testserver.Postgres(t).Address)
	mapped := locktest.Open(t, url, pglock.WithKeys(func(name string) (int64, error) {
		if name == "unknown" {
			return 0, errors.New("no such job")
		}
		return -7, nil
	}))
	plain := locktest.Open(t, url+"&prefix=&mode=row")
	lease := locktest.Lock(t, mapped, "a")
	locktest.Refused(t, mapped, "b")
	locktest.Refused(t, plain, "-7")
	if own, other := names(t, mapped), names(t, plain); !slices.Equal(own, []string{"a"}) || !slices.Equal(other, []string{"-7"}) {
		t.Errorf("the lock is listed as %q with the keys, and as %q without", own, other)
	}
	waiter := locktest.Start(t.Context(), mapped, "b")
	locktest.Must(t, lease.Unlock(t.Context()))
	locktest.Granted(t, waiter, locktest.Timeout)
	for name, locker := range map[string]*distlock.Locker{"unknown": mapped, "job": plain, "07": plain, "+7": plain, "9223372036854775808": plain} {
		if _, err := locker.Mutex(name).Lock(t.Context()); !errors.Is(err, distlock.ErrInvalidName) {
			t.Errorf("%q: %v", name, err)
		}
	}
}

func TestServersOwnTimeoutsEndNoHoldAndNoWait(t *testing.T) {
	t.Parallel()
	server := testserver.Postgres(t, "idle_session_timeout=500ms", "idle_in_transaction_session_timeout=500ms",
		"statement_timeout=500ms", "lock_timeout=100ms", "default_transaction_isolation=serializable")
	inBothModes(t, testserver.PostgresURL(server.Address), func(t *testing.T, url string) {
		// Nothing may depend on a client's idea of the time, either.
		a, b := locktest.Open(t, url+"&timezone=Pacific/Kiritimati"), locktest.Open(t, url+"&timezone=UTC")
		lease := locktest.Lock(t, a, "job")
		waiter := locktest.Start(t.Context(), b, "job")
		locktest.Lasts(t, lease, 2500*time.Millisecond)
		if len(waiter) > 0 {
			t.Fatalf("%+v", <-waiter)
		}
		locktest.Must(t, lease.Unlock(t.Context()))
		locktest.Granted(t, waiter, locktest.Prompt)
	})
}

func TestWaiterDoesNotDelayAnIndexBuild(t *testing.T) {
	t.Parallel()
	server := testserver.Postgres(t)
	admin := testserver.PostgresPool(t, server)
	exec(t, admin, "CREATE TABLE orders AS SELECT generate_series(1, 1000) AS id")
	inBothModes(t, testserver.PostgresURL(server.Address)+"&ttl=1m", func(t *testing.T, url string) {
		lease := locktest.Lock(t, locktest.Open(t, url), "migrate")
		waiter := locktest.Start(t.Context(), locktest.Open(t, url), "migrate")
		awaitClaims(t, admin, "migrate", 2)
		locktest.Succeeds(admin.Exec(locktest.Within(t, locktest.Prompt), "CREATE INDEX CONCURRENTLY ON orders (id)"))(t)
		locktest.Must(t, lease.Unlock(t.Context()))
		locktest.Granted(t, waiter, locktest.Timeout)
	})
}

// Eight Lockers meet a transaction pooler with two server connections. Those in
// advisory mode were told, wrongly, that it is in session mode.
func TestSmallTransactionPoolNeverLetsTwoIn(t *testing.T) {
	t.Parallel()
	server := testserver.PostgresPrimary(t)
	admin := testserver.PostgresPool(t, server)
	url := testserver.PostgresURL(testserver.PgBouncer(t, server, "transaction", 2).Address)
	var lockers []*distlock.Locker
	for range 8 {
		lockers = append(lockers, locktest.Open(t, url+"&mode=row"))
	}
	locktest.Contend(t, lockers, "job", 20)
	for range 8 {
		_ = locktest.OpenFails(t, url+"&pooler=session", "transaction mode")
	}
	awaitClaims(t, admin, "job", 0)
}

// PgBouncer 1.18 exits if a client hangs up on a request to cancel, as one that closes or exits would.
func TestInterruptedQueriesSendNoRequestToCancel(t *testing.T) {
	t.Parallel()
	server := testserver.PostgresPrimary(t)
	admin := testserver.PostgresPool(t, server)
	url := testserver.PostgresURL(testserver.PgBouncer(t, server, "transaction", 20).Address) + "&mode=row"
	locker := locktest.Open(t, url)
	tx := locktest.Succeeds(admin.Begin(t.Context()))(t)
	defer func() { _ = tx.Rollback(context.Background()) }()
	locktest.Succeeds(tx.Exec(t.Context(), "LOCK distlock_results"))(t)
	ctx, cancel := context.WithCancel(t.Context())
	failed := make(chan error)
	go func() {
		_, err := once.Do(ctx, locker, "job", time.Hour, func(context.Context) ([]byte, error) { return nil, nil })
		failed <- err
	}()
	waits := func() bool { return number(t, admin, "SELECT count(*) FROM pg_locks WHERE NOT granted") > 0 }
	locktest.Eventually(t, "a query waits", waits)
	cancel()
	if err := <-failed; !errors.Is(err, context.Canceled) {
		t.Errorf("once.Do: %v", err)
	}
	locktest.Cycle(t, locktest.Open(t, url), "meanwhile")
	locktest.Must(t, locker.Close())
	locktest.Cycle(t, locktest.Open(t, url), "afterwards")
	if !waits() {
		t.Error("a query was cancelled")
	}
}
