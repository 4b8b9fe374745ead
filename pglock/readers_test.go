package pglock_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

func TestReadersAndPermits(t *testing.T) {
	t.Parallel()
	server := testserver.PostgresPrimary(t)
	admin, url := testserver.PostgresPool(t, server), testserver.PostgresURL(server.Address)
	pooled := testserver.PostgresURL(testserver.PgBouncer(t, server, "transaction", 20).Address) + "&mode=row"
	ofEachKind := func(t *testing.T) []*distlock.Locker {
		return []*distlock.Locker{locktest.Open(t, url), locktest.Open(t, url+"&mode=lease"), locktest.Open(t, url+"&mode=row"), locktest.Open(t, pooled)}
	}
	const unmarked = "SELECT count(*)::text FROM pg_locks WHERE locktype = 'advisory' AND classid <> 1668246896"

	t.Run("KindsAndModesExcludeEachOtherAndLeaveNothing", func(t *testing.T) {
		locktest.Mingle(t, ofEachKind(t), "job")
		shows(t, admin, unmarked, "0")
	})

	t.Run("SimultaneousTriesTakeEveryPermitAndNoMore", func(t *testing.T) {
		lockers := ofEachKind(t)
		for round := range 10 {
			var tries []<-chan locktest.Outcome
			for _, locker := range lockers {
				tries = append(tries, start(t.Context(), locker.Semaphore("job", 1+round%3).TryLock))
			}
			if held := releaseWinners(t, tries); held != 1+round%3 {
				t.Fatalf("%d hold %d permits", held, 1+round%3)
			}
		}
	})

	t.Run("PermitsWithDifferentNumbersHoldTogether", func(t *testing.T) {
		lockers := ofEachKind(t)
		for range 10 {
			var calls []<-chan locktest.Outcome
			for i, locker := range append(lockers, lockers[0]) { // the first has two numbers on one connection
				calls = append(calls, start(locktest.Within(t, locktest.Timeout), locker.Semaphore("job", 5+i).Lock))
			}
			if held := releaseWinners(t, calls); held != len(calls) {
				t.Fatalf("%d hold", held)
			}
			shows(t, admin, unmarked, "0")
		}
	})

	t.Run("ReadersAndPermitsTakeTurns", func(t *testing.T) {
		lockers := ofEachKind(t)
		lease := locktest.Succeeds(lockers[0].RWMutex("job").RLock(t.Context()))(t)
		var waiters []<-chan locktest.Outcome
		for i, lock := range []lockFunc{lockers[3].Semaphore("job", 9).Lock, lockers[0].RWMutex("job").RLock, lockers[1].Semaphore("job", 9).Lock, lockers[2].RWMutex("job").RLock} {
			waiters = append(waiters, start(t.Context(), lock))
			awaitClaims(t, admin, "job", i+2)
		}
		for i, waiter := range waiters {
			if line := inspect(t, lockers[0], "job"); len(line.Holders) != 1 || len(line.Waiters) != len(waiters)-i || line.Waiters[0].Permits != 9*((i+1)%2) {
				t.Fatalf("before turn %d: %+v", i, line)
			}
			locktest.Must(t, lease.Unlock(t.Context()))
			lease = locktest.Granted(t, waiter, locktest.Timeout)
		}
	})

	t.Run("ManyReadersUseOneMultiplexedConnection", func(t *testing.T) {
		readers, writer := locktest.Open(t, url+"&max_conns=1"), locktest.Open(t, url)
		var (
			running sync.WaitGroup
			writing [3]atomic.Bool
		)
		for i := range 60 {
			running.Go(func() {
				lock, writes := readers.RWMutex(fmt.Sprint(i%3)).RLock, i < 3
				if writes {
					lock = writer.Mutex(fmt.Sprint(i)).Lock
				}
				for range 5 {
					lease, err := lock(locktest.Within(t, locktest.Timeout))
					if err != nil {
						t.Error(err)
						return
					}
					writing[i%3].CompareAndSwap(false, writes)
					time.Sleep(time.Duration(i%7) * time.Millisecond) // work, so that readers come and go in one batch
					if writing[i%3].CompareAndSwap(true, !writes) && !writes {
						t.Error("a reader is inside with a writer")
					}
					if err := lease.Unlock(t.Context()); err != nil {
						t.Error(err)
					}
				}
			})
		}
		running.Wait()
		shows(t, admin, unmarked, "0")
	})

	t.Run("RowThatPlainSQLHasLockedKeepsThemOut", func(t *testing.T) {
		locker := locktest.Open(t, url+"&mode=row&prefix=")
		exec(t, admin, "INSERT INTO distlock_rows VALUES (-42)")
		rw, semaphore := locker.RWMutex("-42"), locker.Semaphore("-42", 2)
		for _, way := range [][2]lockFunc{{rw.TryRLock, rw.RLock}, {semaphore.TryLock, semaphore.Lock}} {
			tx := locktest.Succeeds(admin.Begin(t.Context()))(t)
			defer func() { _ = tx.Rollback(context.Background()) }()
			locktest.Succeeds(tx.Exec(t.Context(), "SELECT FROM distlock_rows FOR UPDATE"))(t)
			if _, err := way[0](t.Context()); !errors.Is(err, distlock.ErrLocked) {
				t.Fatal(err)
			}
			waiter := start(t.Context(), way[1])
			locktest.Eventually(t, "it shows as a waiter", func() bool {
				line := inspect(t, locker, "-42")
				return len(line.Waiters) == 1 && line.Waiters[0].PID != 0
			})
			locktest.Must(t, tx.Commit(t.Context()))
			lease := locktest.Granted(t, waiter, locktest.Timeout)
			if _, err := admin.Exec(t.Context(), "SELECT FROM distlock_rows FOR UPDATE NOWAIT"); err == nil {
				t.Error("the row is not locked")
			}
			locktest.Must(t, lease.Unlock(t.Context()))
		}
	})
}

// releaseWinners counts the calls that got a lease. The errors of the others must mention refusal.
func releaseWinners(t *testing.T, calls []<-chan locktest.Outcome) int {
	t.Helper()
	var leases []*distlock.Lease
	for _, call := range calls {
		if got := <-call; got.Err == nil {
			leases = append(leases, got.Lease)
		} else if !errors.Is(got.Err, distlock.ErrLocked) {
			t.Fatal(got.Err)
		}
	}
	for _, lease := range leases {
		locktest.Must(t, lease.Unlock(t.Context()))
	}
	return len(leases)
}
