package mysqllock_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/leases"
	"github.com/distlock/distlock/internal/sqlstore"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

// Each of these changes the whole server, so they take turns.
func TestServer(t *testing.T) {
	t.Parallel()
	server := testserver.MySQL(t, "log_bin=binlog", "sync_binlog=1")
	for name, test := range map[string]func(database){
		"WhatWeakensLocksIsReported":      whatWeakensLocksIsReported,
		"SwitchoverEndsTheLeases":         switchoverEndsTheLeases,
		"WaiterGetsNoLockOnAnOldPrimary":  waiterGetsNoLockOnAnOldPrimary,
		"NewConnectionsAreChecked":        newConnectionsAreChecked,
		"BatchesFitASmallPacket":          batchesFitASmallPacket,
		"RenewalsShareStatements":         renewalsShareStatements,
		"ShortBackupCostsNoHolderItsLock": backupCostsNoHolderItsLock,
		"TokensAndResultsOutliveACrash":   tokensAndResultsOutliveACrash,
		"CrashedHolderIsToldFirst":        crashedHolderIsToldFirst,
		"TransactionLimitsEndNoRowHold":   transactionLimitsEndNoRowHold,
		"ConnectionsQuitBeforeClosing":    connectionsQuitBeforeClosing,
	} {
		t.Run(name, func(t *testing.T) { test(newDatabase(t, server)) })
	}
}

// with changes a global setting for the length of test.
func (d database) with(setting string, test func()) {
	name, _, _ := strings.Cut(setting, " ")
	before := d.value("SELECT @@GLOBAL." + name)
	d.exec("SET GLOBAL " + setting)
	defer d.exec("SET GLOBAL " + name + " = " + before)
	test()
}

func whatWeakensLocksIsReported(d database) {
	logged := func(params string) *locktest.Log {
		var log locktest.Log
		locktest.Must(d, locktest.Open(d, d.url+params, log.Option()).Close())
		return &log
	}
	if log := logged(""); log.Has("level=WARN") || log.Has("level=INFO") {
		d.Error("a sound server was reported")
	}
	for _, setting := range []string{"innodb_flush_log_at_trx_commit = 2", "sync_binlog = 0", "max_connections = 23", "max_allowed_packet = 524288"} {
		d.with(setting, func() {
			if !logged("").Has(`level=WARN msg="distlock: ` + strings.Replace(setting, "=", "is", 1)) {
				d.Errorf("%s was not reported", setting)
			}
		})
	}
	d.with("read_only = 1", func() { _ = locktest.OpenFails(d, d.url, "read-only", "primary") })
	d.with("binlog_format = 'STATEMENT'", func() { _ = locktest.OpenFails(d, d.url, "ROW or MIXED") })
	_ = locktest.OpenFails(d, strings.Replace(d.url, "tls=false", "tls=skip-verify", 1), "certificate", "tls=false")

	// The thread that would connect to the source is never started.
	d.exec("CHANGE MASTER TO master_host = '127.0.0.1', master_port = " + testserver.UnusedPort(d) + "; START SLAVE SQL_THREAD")
	defer d.exec("STOP SLAVE; RESET SLAVE ALL")
	if !logged("").Has("read_only is OFF, but this server replicates") {
		d.Error("a replica that may be written to was not reported")
	}
}

func switchoverEndsTheLeases(d database) {
	named, row := locktest.Open(d, d.url+"&ttl=3s"), locktest.Open(d, d.url+"&ttl=3s&mode=row")
	leases := []*distlock.Lease{locktest.Lock(d, named, "a"), locktest.Lock(d, row, "b")}
	d.with("read_only = 1", func() {
		for _, lease := range leases {
			locktest.Lost(d, lease, locktest.Prompt)
		}
		if _, err := named.Mutex("c").TryLock(d.Context()); !errors.Is(err, distlock.ErrUnavailable) {
			d.Errorf("TryLock on a read-only server: %v", err)
		}
	})
	locktest.Cycle(d, named, "b")
	locktest.Cycle(d, row, "a")
}

// The user is an administrator, whose writes a read-only server accepts.
func waiterGetsNoLockOnAnOldPrimary(d database) {
	lease := locktest.Lock(d, locktest.Open(d, d.url), "job")
	waiter := locktest.Start(d.Context(), locktest.Open(d, d.url), "job")
	d.awaitClaims("job", 2)
	d.with("read_only = 1", func() {
		d.exec("DELETE FROM distlock_leases WHERE lock_key = 'distlock/lock/job'")
		_ = lease.Unlock(locktest.Within(d, time.Millisecond)) // the server is read-only
		select {
		case got := <-waiter:
			d.Fatalf("the waiter stopped waiting: %+v", got)
		case <-time.After(time.Second):
		}
	})
	locktest.Granted(d, waiter, locktest.Timeout)
}

func newConnectionsAreChecked(d database) {
	var log locktest.Log
	locker := locktest.Open(d, d.url+"&mode=row", log.Option())
	locktest.Lock(d, locker, "uses the first connection")
	d.with("binlog_format = 'STATEMENT'", func() {
		if _, err := locker.Mutex("job").TryLock(d.Context()); err == nil || !strings.Contains(err.Error(), "ROW or MIXED") || errors.Is(err, distlock.ErrUnavailable) {
			d.Errorf("TryLock: %v", err)
		}
	})
	// A new setting loses nothing, so it starts no grace period.
	d.with("sync_binlog = 0", func() { locktest.Granted(d, locktest.Start(d.Context(), locker, "job"), locktest.Prompt) })
	if !log.Has("sync_binlog is 0") {
		d.Error("a setting that changed after Open was not reported")
	}
}

func batchesFitASmallPacket(d database) {
	d.with("max_allowed_packet = 65536", func() {
		locker := locktest.Open(d, d.url)
		kept := locktest.Lock(d, locker, "kept")
		var waiters []<-chan locktest.Outcome
		for i := range 60 { // together they need several packets
			waiters = append(waiters, locktest.Start(d.Context(), locker, fmt.Sprintf("%01024d", i)))
		}
		for _, waiter := range waiters {
			locktest.Granted(d, waiter, locktest.Timeout)
		}
		locktest.Must(d, kept.Unlock(d.Context()))
	})
}

// renewalsShareStatements also shows that such a statement changes only the records that are as the Locker left them.
func renewalsShareStatements(d database) {
	const names = 100
	store, claims := locktest.Open(d, d.url+"&mode=lease").Driver().(*sqlstore.Driver), make([]driver.Claim, names)
	for i := range claims {
		request := driver.Request{Name: fmt.Sprint(i), ID: format.NewClaimID(), Listener: locktest.Deaf{}}
		claims[i] = locktest.Succeeds(store.NewClaim(request))(d)
		locktest.Succeeds(claims[i].Try(d.Context(), false))(d)
	}
	statements := func() int {
		const query = "SELECT variable_value FROM information_schema.global_status WHERE variable_name = 'QUESTIONS'"
		return locktest.Succeeds(strconv.Atoi(d.value(query)))(d)
	}
	const stored = "SELECT CONCAT(version, value) FROM distlock_leases WHERE lock_key = 'distlock/lock/2'"
	d.exec("DELETE FROM distlock_leases WHERE lock_key = 'distlock/lock/0'")
	locktest.Start(d.Context(), locktest.Open(d, d.url), "1")
	d.awaitClaims("1", 2)
	old, before := d.value(stored), statements()
	renewals := store.Renew(d.Context(), claims)
	if sent := statements() - before; sent > 2*names {
		d.Errorf("%d renewals took %d statements", names, sent)
	}
	for i, renewal := range renewals {
		if i == 0 && !errors.Is(renewal.Err, driver.ErrLost) || i > 0 && (renewal.Err != nil || renewal.Expires.Before(time.Now())) {
			d.Errorf("the renewal of %d is %+v", i, renewal)
		}
	}
	d.expect(`SELECT COUNT(*) FROM distlock_leases WHERE value LIKE '%"held":%'`, fmt.Sprint(names-1)) // a renewal adds it
	if d.value(stored) == old {
		d.Error("a renewal has left its record as it was")
	}
	d.awaitClaims("0", 0)
	d.awaitClaims("1", 2)

	old = d.value(stored)
	late := &sqlstore.WholeEdits{
		Renewals: []leases.Record{{Key: "distlock/lock/2", Value: d.value(strings.Replace(stored, "version, ", "", 1))}},
		Renewed:  []string{"revived"}, JoinUntil: time.Now().Add(-time.Hour).UnixMicro(),
	}
	if done := locktest.Succeeds(store.Server.EditWhole(d.Context(), late))(d).Records; len(done) > 0 {
		d.Errorf("a renewal after the deadline dealt with %v", done)
	}
	d.expect(stored, old)
}

func backupCostsNoHolderItsLock(d database) {
	locker, backup := locktest.Open(d, d.url), d.plainSession()
	kept := locktest.Lock(d, locker, "kept")
	locktest.Must(d, backup("FLUSH TABLES WITH READ LOCK"))
	waiter := locktest.Start(d.Context(), locker, "job")
	locktest.Lasts(d, kept, 3*time.Second) // longer than any statement waits
	if len(waiter) > 0 {
		d.Fatalf("the waiter stopped waiting: %+v", <-waiter)
	}
	locktest.Must(d, backup("UNLOCK TABLES"))
	locktest.Granted(d, waiter, locktest.Timeout)
	locktest.Must(d, kept.Unlock(d.Context()))
}

func transactionLimitsEndNoRowHold(d database) {
	d.with("idle_write_transaction_timeout = 1", func() {
		d.with("idle_transaction_timeout = 1", func() {
			locktest.Lasts(d, locktest.Lock(d, locktest.Open(d, d.url+"&mode=row"), "job"), 2*time.Second)
		})
	})
}

// The server logs a connection that closes without quitting as aborted.
func connectionsQuitBeforeClosing(d database) {
	const aborted = "SELECT variable_value FROM information_schema.global_status WHERE variable_name = 'ABORTED_CLIENTS'"
	alone := func() bool {
		return d.value("SELECT COUNT(*) FROM information_schema.processlist WHERE db = DATABASE()") == "1"
	}
	before := d.value(aborted)
	locker := locktest.Open(d, d.url+"&ttl=4s")
	lease := locktest.Lock(d, locker, "job")
	companions := d.value("SELECT IS_USED_LOCK(" + jobKey + ")")
	locktest.Must(d, lease.Unlock(d.Context()))
	locktest.Eventually(d, "the unused connection closes", func() bool {
		return d.value("SELECT COUNT(*) FROM information_schema.processlist WHERE id = "+companions) == "0"
	})
	locktest.Cycle(d, locker, "job")
	locktest.Must(d, locker.Close())
	locktest.Eventually(d, "a closed Locker has no connection", alone)
	d.expect(aborted, before)
}

func crashedHolderIsToldFirst(d database) {
	other := locktest.Open(d, d.url+"&mode=row")
	locktest.ToldFirst(d.T, d.url, d.server.Restart, func(ctx context.Context) error {
		return take(ctx, other)
	})
}

func tokensAndResultsOutliveACrash(d database) {
	named, row := locktest.Open(d, d.url+"&ttl=5s"), locktest.Open(d, d.url+"&ttl=5s&mode=row")
	d.exec("INSERT INTO distlock_sequence VALUES (1, 1 << 55)") // so far ahead that the clock cannot help
	d.once(named, "order", "first")
	stale := []*distlock.Lease{locktest.Lock(d, named, "a"), locktest.Lock(d, row, "b")}
	waiters := []<-chan locktest.Outcome{locktest.Start(d.Context(), row, "a"), locktest.Start(d.Context(), named, "b")}
	d.awaitClaims("a", 2)
	d.server.Restart()
	for i, lease := range stale {
		locktest.Lost(d, lease, locktest.Prompt)
		successor := locktest.Granted(d, waiters[i], locktest.Timeout)
		if successor.Token() <= lease.Token() || lease.Token() < 1<<61 {
			d.Errorf("token %d came after %d", successor.Token(), lease.Token())
		}
		if err := lease.Unlock(d.Context()); !errors.Is(err, distlock.ErrLost) {
			d.Errorf("the stale Unlock: %v", err)
		}
		locktest.Must(d, successor.Unlock(d.Context()))
	}
	if got := d.once(named, "order", "again"); got != "first" {
		d.Errorf("the result is %q", got)
	}
}

func TestOnlyARestartThatMayLoseCommitsStartsAGracePeriod(t *testing.T) {
	t.Parallel()
	for flush, waits := range map[string]bool{"1": false, "2": true} {
		server := testserver.MySQL(t, "innodb_flush_log_at_trx_commit="+flush)
		url := testserver.MySQLURL(server.Address)
		locktest.Cycle(t, locktest.Open(t, url), "job")
		admin := testserver.MySQLDB(t, server)
		locktest.Eventually(t, "its start time can be told from the next", func() bool {
			var name string
			var uptime int
			return admin.QueryRow("SHOW GLOBAL STATUS LIKE 'Uptime'").Scan(&name, &uptime) == nil && uptime > 2 || !waits
		})
		server.Restart()
		if _, err := locktest.OpenUnaware(t, url).Mutex("free").TryLock(t.Context()); (err != nil) != waits || waits && !strings.Contains(err.Error(), "grace period") {
			t.Errorf("with innodb_flush_log_at_trx_commit=%s: %v", flush, err)
		}
	}
}
