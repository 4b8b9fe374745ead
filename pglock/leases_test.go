package pglock_test

import (
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/pglock"
)

func TestLeaseMode(t *testing.T) {
	t.Parallel()
	server := testserver.Postgres(t)
	admin, url := testserver.PostgresPool(t, server), testserver.PostgresURL(server.Address)
	locktest.LeaseMode(t, url, []string{"advisory", "row"},
		func() int {
			return int(number(t, admin, "SELECT count(*) FROM pg_class WHERE relname LIKE 'distlock%'"))
		},
		func(sql string) { exec(t, admin, sql) })

	t.Run("StoredFormat", func(t *testing.T) {
		locker := locktest.Succeeds(pglock.New(t.Context(), admin, pglock.WithLeases(), distlock.WithPrefix("a/b")))(t)
		defer func() { _ = locker.Close() }()
		locktest.Succeeds(locker.Semaphore("job", 3).Lock(t.Context()))(t)
		var value string
		locktest.Must(t, admin.QueryRow(t.Context(), `SELECT encode(value, 'escape') FROM distlock_leases WHERE key = 'a%2Fb/lock/job'`).Scan(&value))
		if !regexp.MustCompile(`^1 [A-Z2-7]{13} 0\n[0-9a-f]{32}\.[0-9a-f]{12} \d{16} s3 ` + harness.PermitPattern + `$`).MatchString(value) {
			t.Errorf("the row has %q", value)
		}
	})
	t.Run("WhatNeedsAdvisoryLocksIsRefused", func(t *testing.T) {
		for want, option := range map[string]distlock.Option{
			"WithKeys": pglock.WithKeys(func(string) (int64, error) { return 1, nil }), "keep one": pglock.WithRowLocks(),
		} {
			if _, err := distlock.Open(t.Context(), url+"&mode=lease", option); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want %q", err, want)
			}
		}
		tx := locktest.Succeeds(admin.Begin(t.Context()))(t)
		defer func() { _ = tx.Rollback(t.Context()) }()
		if err := pglock.LockTx(t.Context(), locktest.Open(t, url+"&mode=lease"), tx, "job"); err == nil || !strings.Contains(err.Error(), "lease mode") {
			t.Errorf("LockTx: %v", err)
		}
	})
	t.Run("SettingsOfTheRoleDoNotMatter", func(t *testing.T) {
		hostile := url + "&mode=lease&prefix=settings&default_transaction_isolation=serializable&bytea_output=escape&standard_conforming_strings=off&datestyle=german&timezone=Asia/Tokyo"
		locktest.Contend(t, []*distlock.Locker{locktest.Open(t, hostile), locktest.Open(t, hostile), locktest.Open(t, hostile)}, `a\b'`, 20)
	})
	t.Run("AnotherSearchPathGetsNoTableOfItsOwn", func(t *testing.T) {
		locktest.Cycle(t, locktest.Open(t, url+"&mode=lease"), "job")
		exec(t, admin, "CREATE SCHEMA own")
		_, err := locktest.Open(t, url+"&mode=lease&search_path=own").Mutex("job").TryLock(t.Context())
		if err == nil || !strings.Contains(err.Error(), "search_path") || number(t, admin, "SELECT count(*) FROM pg_tables WHERE schemaname = 'own'") != 0 {
			t.Errorf("TryLock: %v", err)
		}
		locktest.Cycle(t, locktest.Open(t, url+"&mode=lease&search_path=own,public"), "job")
	})
	t.Run("BlockedResultsCostNoLease", func(t *testing.T) {
		locker := locktest.Open(t, url+"&mode=lease&ttl=2s")
		lease, tx := locktest.Lock(t, locker, "kept"), locktest.Succeeds(admin.Begin(t.Context()))(t)
		defer func() { _ = tx.Rollback(t.Context()) }()
		locktest.Succeeds(tx.Exec(t.Context(), "LOCK distlock_results"))(t)
		for range 4 {
			go func() { _, _ = locker.Driver().Info().Results.Load(t.Context(), "key") }()
		}
		locktest.Lasts(t, lease, 3*time.Second)
	})
	t.Run("OneConnectionIsEnough", func(t *testing.T) {
		var conns locktest.Conns
		locker := locktest.Open(t, url+"&mode=lease&max_conns=1", conns.Option)
		locktest.Contend(t, []*distlock.Locker{locker, locktest.Open(t, url+"&mode=lease")}, "job", 5)
		gives(t, locker, "key", "value", "value")
		if _, peak := conns.Count(); peak != 1 || locker.Guarantees().Quiet {
			t.Errorf("%d connections, %+v", peak, locker.Guarantees())
		}
	})
}

func TestLeaseOutlastsACrashAndAFailover(t *testing.T) {
	t.Parallel()
	primary := testserver.PostgresPrimary(t)
	standby := testserver.PostgresStandby(t, primary)
	url := testserver.PostgresURL(primary.Address+","+standby.Address) + "&mode=lease"
	locktest.OutlastsOutage(t, url, func() { primary.Kill(); primary.Start(); primary.AwaitReady() })
	locktest.OutlastsOutage(t, url, func() {
		primary.Kill()
		exec(t, testserver.PostgresPool(t, standby), "SELECT pg_promote()")
	})
}

func TestLeaseIsNotGrantedBeforeTheSynchronousStandbyHasIt(t *testing.T) {
	t.Parallel()
	primary := testserver.PostgresPrimary(t)
	standby := testserver.PostgresStandby(t, primary)
	locker := locktest.Open(t, testserver.PostgresURL(primary.Address)+"&mode=lease&synchronous_commit=off&statement_timeout=200")
	locktest.Cycle(t, locker, "job")
	standby.Freeze()
	if _, err := locker.Mutex("job", distlock.WithWait(time.Second)).Lock(t.Context()); err == nil {
		t.Error("the lock was granted")
	}
	standby.Thaw()
	locktest.Cycle(t, locker, "job")
}
