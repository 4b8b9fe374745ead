package pglock_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/stdlib"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/pglock"
)

func TestRecords(t *testing.T) {
	t.Parallel()
	server := testserver.Postgres(t)
	admin, url := testserver.PostgresPool(t, server), testserver.PostgresURL(server.Address)
	locktest.SQLRecords(t, url, stdlib.OpenDBFromPool(admin), "key")

	t.Run("WhatNeedsAdvisoryLocksIsRefused", func(t *testing.T) {
		for want, option := range map[string]distlock.Option{
			"WithKeys": pglock.WithKeys(func(string) (int64, error) { return 1, nil }), "keep one": pglock.WithRowLocks(),
		} {
			if _, err := distlock.Open(t.Context(), url+"&mode=lease", option); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want %q", err, want)
			}
		}
	})
	t.Run("SettingsOfTheRoleDoNotMatter", func(t *testing.T) {
		hostile := url + "&mode=lease&prefix=settings&default_transaction_isolation=serializable&bytea_output=escape&standard_conforming_strings=off&datestyle=german&timezone=Asia/Tokyo"
		locktest.Contend(t, []*distlock.Locker{locktest.Open(t, hostile), locktest.Open(t, hostile), locktest.Open(t, hostile)}, `a\b'`, 20)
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
	t.Run("BusyLockerDoesNotWaitForAutovacuum", func(t *testing.T) {
		locker := locktest.Open(t, url+"&prefix=busy")
		var running sync.WaitGroup
		for worker := range 100 {
			running.Go(func() {
				for range 60 {
					if err := locker.Do(t.Context(), fmt.Sprint(worker), func(context.Context) error { return nil }); err != nil {
						t.Error(err)
					}
				}
			})
		}
		running.Wait()
		locktest.Eventually(t, "the table is vacuumed", func() bool {
			return number(t, admin, `SELECT pg_stat_get_vacuum_count('distlock_leases'::regclass)`) > 0
		})
	})
	t.Run("HandoverTakesNoRequestOfTheWaiter", func(t *testing.T) {
		holder := locktest.Open(t, url+"&mode=lease")
		next, link := locktest.OpenLinked(t, url+"&mode=lease")
		lease, waiter := queue(t, holder, next, "handed")
		link.HoldRequests()
		locktest.Must(t, lease.Unlock(t.Context()))
		if token := locktest.Granted(t, waiter, 4*time.Second).Token(); token <= lease.Token() {
			t.Errorf("token %d came after %d", token, lease.Token())
		}
	})
	// A real queue fills only at 8 GB, so this role finds a pg_notify that fails in the same way.
	t.Run("FullQueueOfNoticesCostsNoRelease", func(t *testing.T) {
		exec(t, admin, `CREATE SCHEMA noisy; CREATE FUNCTION noisy.pg_notify(text, text) RETURNS void LANGUAGE plpgsql
			AS $$ BEGIN RAISE program_limit_exceeded USING MESSAGE = 'too many notifications in the NOTIFY queue'; END $$`)
		holder := locktest.Open(t, url+"&mode=lease&search_path=public,noisy,pg_catalog")
		lease, waiter := queue(t, holder, locktest.Open(t, url+"&mode=lease&ttl=3s"), "unheard")
		locktest.Must(t, lease.Unlock(t.Context()))
		locktest.Granted(t, waiter, 10*time.Second)
	})
	t.Run("AdviceIsEnoughIfPublicMayExecuteNothing", func(t *testing.T) {
		exec(t, admin, `CREATE ROLE app LOGIN PASSWORD '`+locktest.Secret+`'; DROP PROCEDURE distlock_edit_leases;
			ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON ROUTINES FROM PUBLIC`)
		limited := strings.Replace(url, "postgres@", "app:"+locktest.Secret+"@", 1) + "&mode=lease"
		followAdvice(t, admin, limited)
		locktest.Cycle(t, locktest.Open(t, limited), "advised")
	})
	t.Run("OneConnectionIsEnough", func(t *testing.T) {
		var conns locktest.Conns
		locker := locktest.Open(t, url+"&mode=lease&max_conns=1", distlock.WithSetting(conns.Option))
		locktest.Contend(t, []*distlock.Locker{locker, locktest.Open(t, url+"&mode=lease")}, "job", 5)
		gives(t, locker, "key", "value", "value")
		if _, peak := conns.Count(); peak != 1 || locker.Guarantees().Quiet {
			t.Errorf("%d connections, %+v", peak, locker.Guarantees())
		}
	})
}

// queue has holder take a lock, and next wait for it.
func queue(t *testing.T, holder, next *distlock.Locker, name string) (*distlock.Lease, <-chan locktest.Outcome) {
	lease, waiter := locktest.Lock(t, holder, name), locktest.Start(t.Context(), next, name)
	locktest.Eventually(t, "the waiter has queued", func() bool { return len(inspect(t, holder, name).Waiters) == 1 })
	return lease, waiter
}

func TestLongContention(t *testing.T) {
	url := testserver.PostgresURL(testserver.Postgres(t, "max_connections=700").Address)
	t.Run("LastRelease", func(t *testing.T) { locktest.ExcludesTheLastRelease(t, testserver.Root(), url, true) })
	locktest.FleetAt(url + "&mode=lease").HoldsUnderContention(t)
}

func TestHandedLeaseOutlastsACrashThatUndoesTheRelease(t *testing.T) {
	t.Parallel()
	server := testserver.Postgres(t, "wal_writer_delay=10s") // so the release is not written before the crash
	url := testserver.PostgresURL(server.Address) + "&mode=lease&lock_delay=0s"
	holder := locktest.Open(t, url)
	next, link := locktest.OpenLinked(t, url)
	lease, waiter := queue(t, holder, next, "job")
	link.HoldRequests()
	locktest.Must(t, lease.Unlock(t.Context()))
	handed := locktest.Granted(t, waiter, 4*time.Second)
	server.Kill()
	link.Cut()
	server.Start()
	server.AwaitReady()
	operator := locktest.Open(t, url)
	t.Log("the crash has undone the release:", len(inspect(t, operator, "job").Waiters) > 0) // it nearly always has
	locktest.Refused(t, operator, "job")
	link.Heal()
	locktest.Eventually(t, "the handed hold is the only claim", func() bool {
		line := inspect(t, operator, "job")
		return len(line.Waiters) == 0 && len(line.Holders) == 1 && line.Holders[0].Token == handed.Token()
	})
	locktest.Must(t, handed.Unlock(t.Context()))
	if token := locktest.Cycle(t, operator, "job"); token <= handed.Token() {
		t.Errorf("token %d came after %d", token, handed.Token())
	}
}

func TestLeaseOutlastsACrashAndAFailover(t *testing.T) {
	t.Parallel()
	primary := testserver.PostgresPrimary(t)
	standby := testserver.PostgresStandby(t, primary)
	url := testserver.PostgresURL(primary.Address+","+standby.Address) + "&mode=lease&lock_delay=0s"
	locktest.OutlastsOutage(t, url, func() { primary.Kill(); primary.Start(); primary.AwaitReady() })
	locktest.OutlastsOutage(t, url, func() {
		primary.Kill()
		testserver.PromotePostgres(t, standby)
	})
}

func TestLeaseModeWhileTheSynchronousStandbyIsAway(t *testing.T) {
	t.Parallel()
	primary := testserver.PostgresPrimary(t)
	standby, admin := testserver.PostgresStandby(t, primary), testserver.PostgresPool(t, primary)
	url := testserver.PostgresURL(primary.Address) + "&mode=lease&ttl=2s&synchronous_commit=off"
	lockers := []*distlock.Locker{locktest.Open(t, url+"&prefix=counted"), locktest.Open(t, url+"&statement_timeout=200")}
	var waiters []<-chan locktest.Outcome
	for _, locker := range lockers {
		locktest.Lock(t, locker, "renewed")
	}
	standby.Freeze()
	waiters = append(waiters, locktest.Start(t.Context(), lockers[1], "cancelled commit"))
	const counted = `SELECT count(*) FROM pg_stat_activity WHERE application_name = 'distlock:counted'`
	for i := range 60 {
		waiters = append(waiters, locktest.Start(t.Context(), lockers[0], fmt.Sprint(i)))
		time.Sleep(100 * time.Millisecond) // six timeouts pass in all
		if stuck := number(t, admin, counted+` AND wait_event = 'SyncRep'`); stuck > 2 {
			t.Fatalf("%d backends wait for the standby, which leaves none of the three for a probe", stuck)
		}
		// A backend is listed for a moment after its connection has been closed.
		locktest.Eventually(t, "the Locker has at most three backends", func() bool { return number(t, admin, counted) <= 3 })
	}
	if slices.ContainsFunc(waiters, func(waiter <-chan locktest.Outcome) bool { return len(waiter) > 0 }) {
		t.Fatal("a lock was granted, or a waiter has failed")
	}
	standby.Thaw()
	for _, waiter := range waiters {
		locktest.Granted(t, waiter, locktest.Timeout)
	}
}
