package locktest

import (
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/distlock/distlock"
)

// SQLRecords checks the table of records on both SQL servers. url names no mode, and the
// database of admin, which has no tables. keyColumn is the key of distlock_leases.
func SQLRecords(t *testing.T, url string, admin *sql.DB, keyColumn string) {
	exec := func(statement string) { Succeeds(admin.Exec(statement))(t) }
	t.Run("InspectionCreatesNothing", func(t *testing.T) {
		operator := Open(t, url, InspectOnly)
		line := Succeeds(operator.Inspect(t.Context(), "job"))(t)
		for line, err := range operator.List(t.Context(), "") {
			t.Errorf("%+v, %v", line, err)
		}
		var tables int
		count := admin.QueryRow(`SELECT COUNT(*) FROM information_schema.tables WHERE table_name LIKE 'distlock%'`)
		Must(t, count.Scan(&tables))
		if tables != 0 || len(line.Holders) != 0 {
			t.Errorf("%d tables, %+v", tables, line)
		}
	})
	t.Run("AmbiguousSettingsAreRefused", func(t *testing.T) {
		_ = OpenFails(t, url+"&mode=lease&prefix=", "give a prefix")
		Cycle(t, Open(t, url+"&Mode=%20Lease"), "job")
	})
	t.Run("ThousandHoldsAndWaitersUseEightConnections", func(t *testing.T) {
		var (
			conns  Conns
			all    sync.WaitGroup
			held   = make([]*distlock.Lease, 1000)
			waits  = make([]<-chan Outcome, len(held))
			prefix = distlock.WithPrefix("thousand")
			pair   = []*distlock.Locker{Open(t, url, prefix, distlock.WithSetting(conns.Option)), Open(t, url, prefix, distlock.WithSetting(conns.Option))}
		)
		for i := range held {
			all.Go(func() {
				held[i] = (<-Start(t.Context(), pair[i%2], fmt.Sprint(i))).Lease
				waits[i] = Start(t.Context(), pair[1-i%2], fmt.Sprint(i))
			})
		}
		all.Wait()
		Eventually(t, "every name has a holder and a waiter", func() bool {
			names := 0
			for line, err := range pair[0].List(t.Context(), "") {
				Must(t, err)
				names += len(line.Holders) * len(line.Waiters)
			}
			return names == len(held)
		})
		for _, lease := range held {
			all.Go(func() {
				if err := lease.Unlock(t.Context()); err != nil {
					t.Error(err)
				}
			})
		}
		all.Wait()
		for _, wait := range waits {
			Granted(t, wait, Timeout)
		}
		if _, peak := conns.Count(); peak > 8 {
			t.Errorf("%d connections were open at once", peak)
		}
	})
	t.Run("ServerEditsAsDefined", func(t *testing.T) { editsAsDefined(t, Open(t, url)) })
	t.Run("WholeEditsLeaveOtherRecordsAlone", func(t *testing.T) { editsWholeRecords(t, Open(t, url)) })
	t.Run("LockedRowsCostOnlyTheirNames", func(t *testing.T) {
		const ttl = 3 * time.Second
		holder, other := Open(t, url, distlock.WithTTL(ttl)), Open(t, url, distlock.WithTTL(ttl))
		cutOff, link := OpenLinked(t, url, distlock.WithTTL(ttl))
		var kept, stuck []*distlock.Lease
		tx := Succeeds(admin.Begin())(t)
		defer func() { _ = tx.Rollback() }()
		for i := range 5 { // the names alternate in a batch
			kept, stuck = append(kept, Lock(t, holder, fmt.Sprint(i))), append(stuck, Lock(t, holder, fmt.Sprint(i, "-stuck")))
			Succeeds(tx.Exec(fmt.Sprintf(`DELETE FROM distlock_leases WHERE %s = 'distlock/lock/%d-stuck'`, keyColumn, i)))(t)
		}
		// This client sends a batch with names of both kinds, and then hears nothing more.
		link.Delay(100 * time.Millisecond)
		link.DropReplies()
		for _, name := range []string{"0", "1", "1-stuck", "2", "2-stuck"} {
			Start(t.Context(), cutOff, name)
		}
		if _, err := other.Mutex("0-stuck").TryLock(t.Context()); !errors.Is(err, distlock.ErrUnavailable) {
			t.Errorf("TryLock of a locked row: %v", err)
		}
		for stuck[0].Context().Err() == nil {
			Must(t, Succeeds(holder.Mutex("free").TryLock(t.Context()))(t).Unlock(t.Context()))
			Lasts(t, kept[0], ttl/30)
		}
		Lasts(t, kept[0], ttl/2)
		for _, lease := range kept {
			Must(t, lease.Unlock(t.Context()))
		}
	})
	t.Run("DamagedRowFailsAlone", func(t *testing.T) {
		locker, link := OpenLinked(t, url)
		exec(`INSERT INTO distlock_leases VALUES ('distlock/lock/damaged', 1, 'not a lock')`)
		FailsAlone(t, locker, link, "damaged")
		if _, err := locker.Inspect(t.Context(), "damaged"); err == nil || !strings.Contains(err.Error(), "delete the record") {
			t.Errorf("Inspect: %v", err)
		}
	})
	t.Run("DroppedTableIsCreatedAgain", func(t *testing.T) {
		locker := Open(t, url+"&ttl=2s&prefix=dropped")
		lease := Lock(t, locker, "dropped")
		exec(`DROP TABLE distlock_leases`)
		Lost(t, lease, 2*time.Second)
		if token := Cycle(t, locker, "dropped"); token <= lease.Token() {
			t.Errorf("token %d came after %d", token, lease.Token())
		}
	})
}

// OutlastsOutage checks that a holder and a waiter in lease mode keep their places while outage restarts or replaces the server.
func OutlastsOutage(t *testing.T, url string, outage func()) {
	t.Helper()
	holder, other := Open(t, url), Open(t, url)
	lease := Lock(t, holder, "job")
	waiter := Start(t.Context(), other, "job")
	Eventually(t, "the waiter has queued", func() bool { return len(Succeeds(holder.Inspect(t.Context(), "job"))(t).Waiters) == 1 })
	outage()
	Cycle(t, holder, "another")
	Refused(t, Open(t, url), "job")
	if len(waiter) > 0 {
		t.Fatalf("the waiter stopped waiting: %+v", <-waiter)
	}
	Must(t, lease.Unlock(t.Context()))
	next := Granted(t, waiter, 5*time.Second)
	if Must(t, next.Unlock(t.Context())); next.Token() <= lease.Token() {
		t.Errorf("token %d came after %d", next.Token(), lease.Token())
	}
}
