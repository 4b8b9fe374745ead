package pglock_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	_ "github.com/distlock/distlock/memlock"
	"github.com/distlock/distlock/pglock"
)

// A txFixture has a Locker and a pool that go the same way, and a direct pool to look into the server.
type txFixture struct {
	directURL    string
	locker       *distlock.Locker
	pool, direct *pgxpool.Pool
}

func TestLockTx(t *testing.T) {
	t.Parallel()
	server := testserver.PostgresPrimary(t, "deadlock_timeout=100ms")
	url, direct := testserver.PostgresURL(server.Address), testserver.PostgresPool(t, server)
	pooler := testserver.PgBouncer(t, server, "transaction", 4)
	pooled := txFixture{url, locktest.Open(t, testserver.PostgresURL(pooler.Address)+"&mode=row"), testserver.PostgresPool(t, pooler), direct}
	plain := txFixture{url, locktest.Open(t, url), testserver.PostgresPool(t, server), direct}
	exec(t, direct, `CREATE TABLE bookings (seat int); CREATE TABLE counter AS SELECT 0 AS n`)

	for way, s := range map[string]txFixture{"direct": plain, "pooled": pooled} {
		t.Run(way+"/LastsUntilTheTransactionEnds", s.lastsUntilTheTransactionEnds)
		t.Run(way+"/ExcludesLeases", s.excludesLeases)
		t.Run(way+"/KeepsACounterRight", s.keepsACounterRight)
		t.Run(way+"/LeavesNothingWhenCancelled", s.leavesNothingWhenCancelled)
	}
	t.Run("TakesTurnsWithEveryMode", plain.takesTurnsWithEveryMode)
	t.Run("ExcludesReadersAndPermits", plain.excludesReadersAndPermits)
	t.Run("FollowsTheLockersKeys", plain.followsTheLockersKeys)
	t.Run("WhatEachIsolationLevelSees", plain.whatEachIsolationLevelSees)
	t.Run("EndsWithItsSavepoint", plain.endsWithItsSavepoint)
	t.Run("TellsFailuresApart", plain.tellsFailuresApart)
	t.Run("RefusesBadInputAndKeepsTheTransaction", plain.refusesBadInput)
}

func (s txFixture) begin(t *testing.T, level pgx.TxIsoLevel) pgx.Tx {
	t.Helper()
	tx := locktest.Succeeds(s.pool.BeginTx(locktest.Within(t, locktest.Timeout), pgx.TxOptions{IsoLevel: level}))(t)
	t.Cleanup(func() { _ = tx.Rollback(context.Background()) })
	return tx
}

func (s txFixture) holder(t *testing.T, name string) pgx.Tx {
	t.Helper()
	tx := s.begin(t, pgx.ReadCommitted)
	locktest.Must(t, pglock.TryLockTx(t.Context(), s.locker, tx, name))
	return tx
}

const waitsInServer = "SELECT count(*)::text FROM pg_locks WHERE NOT granted"

// queue returns once tx waits behind one holder.
func (s txFixture) queue(ctx context.Context, t *testing.T, tx pgx.Tx, name string) <-chan error {
	t.Helper()
	result := make(chan error, 1)
	go func() { result <- pglock.LockTx(ctx, s.locker, tx, name) }()
	shows(t, s.direct, waitsInServer, "1")
	return result
}

func wantLocked(t *testing.T, err error) {
	t.Helper()
	if !errors.Is(err, distlock.ErrLocked) || errors.Is(err, distlock.ErrUnavailable) {
		t.Fatalf("got %v, want ErrLocked", err)
	}
}

func stateOf(err error) string {
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok {
		return refusal.Code
	}
	return ""
}

func (s txFixture) lastsUntilTheTransactionEnds(t *testing.T) {
	ctx := locktest.Within(t, locktest.Timeout)
	for _, end := range []func(pgx.Tx, context.Context) error{pgx.Tx.Commit, pgx.Tx.Rollback} {
		first, second := s.holder(t, "job"), s.begin(t, pgx.ReadCommitted)
		locktest.Must(t, pglock.LockTx(ctx, s.locker, first, "job"))
		wantLocked(t, pglock.TryLockTx(ctx, s.locker, second, "job"))
		for _, other := range []string{"Job", "job ", "job\x00", "\xff'; --", strings.Repeat("j", 1024)} {
			locktest.Must(t, pglock.TryLockTx(ctx, s.locker, second, other))
		}
		waiting := s.queue(ctx, t, second, "job")
		locktest.Must(t, end(first, ctx))
		locktest.Must(t, <-waiting)
		locktest.Must(t, end(second, ctx))
		awaitClaims(t, s.direct, "job", 0)
	}
}

func (s txFixture) excludesLeases(t *testing.T) {
	ctx := locktest.Within(t, locktest.Timeout)
	for _, other := range []*distlock.Locker{s.locker, locktest.Open(t, s.directURL), locktest.Open(t, s.directURL+"&mode=row")} {
		lease, tx := locktest.Lock(t, other, "job"), s.begin(t, pgx.ReadCommitted)
		wantLocked(t, pglock.TryLockTx(ctx, s.locker, tx, "job"))
		waiting := s.queue(ctx, t, tx, "job")
		locktest.Must(t, lease.Unlock(ctx))
		locktest.Must(t, <-waiting)

		locktest.Refused(t, other, "job")
		next := locktest.Start(ctx, other, "job")
		shows(t, s.direct, waitsInServer, "1")
		locktest.Must(t, tx.Commit(ctx))
		locktest.Must(t, locktest.Granted(t, next, locktest.Timeout).Unlock(ctx))
	}
}

func (s txFixture) takesTurnsWithEveryMode(t *testing.T) {
	ctx, leases := locktest.Within(t, 2*locktest.Timeout), locktest.Open(t, s.directURL+"&mode=lease")
	for _, level := range []pgx.TxIsoLevel{pgx.ReadCommitted, pgx.RepeatableRead} {
		tx := s.begin(t, level)
		locktest.Succeeds(tx.Exec(ctx, "SELECT"))(t) // a snapshot that is older than the lease
		lease := locktest.Lock(t, leases, "job")
		wantLocked(t, pglock.TryLockTx(ctx, leases, tx, "job"))
		awaitClaims(t, s.direct, "job", 1)
		shows(t, s.direct, "SELECT count(*)::text FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 1", "0")
		locktest.Must(t, lease.Unlock(ctx))
		locktest.Must(t, pglock.TryLockTx(ctx, leases, tx, "job"))
		locktest.Refused(t, leases, "job")
		locktest.Must(t, tx.Rollback(ctx))
	}
	var (
		inside  atomic.Int32
		running sync.WaitGroup
	)
	work := func(context.Context) error {
		defer inside.Add(-1)
		if inside.Add(1) > 1 {
			return errors.New("two holders at once")
		}
		time.Sleep(time.Millisecond) // work, which leaves room for an intruder
		return nil
	}
	for i, locker := range []*distlock.Locker{leases, s.locker, locktest.Open(t, s.directURL+"&mode=lease"), locktest.Open(t, s.directURL+"&mode=row"), leases, s.locker} {
		running.Go(func() {
			for range 40 {
				var err error
				if i < 4 {
					err = locker.Do(ctx, "job", work)
				} else {
					err = pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error {
						if err := pglock.LockTx(ctx, locker, tx, "job"); err != nil {
							return err
						}
						return work(ctx)
					})
				}
				if err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	running.Wait()
}

func (s txFixture) excludesReadersAndPermits(t *testing.T) {
	ctx := locktest.Within(t, locktest.Timeout)
	for _, try := range []func(context.Context) (*distlock.Lease, error){s.locker.RWMutex("shared").TryRLock, s.locker.Semaphore("shared", 2).TryLock} {
		lease, tx := locktest.Succeeds(try(ctx))(t), s.begin(t, pgx.ReadCommitted)
		wantLocked(t, pglock.TryLockTx(ctx, s.locker, tx, "shared"))
		locktest.Must(t, lease.Unlock(ctx))
		locktest.Must(t, pglock.LockTx(ctx, s.locker, tx, "shared"))
		_, err := try(ctx)
		wantLocked(t, err)
		locktest.Must(t, tx.Commit(ctx))
	}
}

func (s txFixture) keepsACounterRight(t *testing.T) {
	const workers, rounds = 4, 25
	exec(t, s.direct, `UPDATE counter SET n = 0`)
	ctx, locker, pool := locktest.Within(t, locktest.Timeout), s.locker, s.pool
	increment := func(ctx context.Context, tx pgx.Tx) error {
		var n int
		if err := tx.QueryRow(ctx, `SELECT n FROM counter`, pgx.QueryExecModeExec).Scan(&n); err != nil {
			return err
		}
		_, err := tx.Exec(ctx, `UPDATE counter SET n = $1`, pgx.QueryExecModeExec, n+1)
		return err
	}
	var running sync.WaitGroup
	for range workers {
		running.Go(func() {
			for range rounds {
				err := pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
					if err := pglock.LockTx(ctx, locker, tx, "counter"); err != nil {
						return err
					}
					return increment(ctx, tx)
				})
				if err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	running.Wait()
	if n := number(t, s.direct, `SELECT n FROM counter`); n != workers*rounds {
		t.Errorf("the counter is %d, want %d", n, workers*rounds)
	}
}

func (s txFixture) leavesNothingWhenCancelled(t *testing.T) {
	s.holder(t, "job")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	waiting := s.queue(ctx, t, s.begin(t, pgx.ReadCommitted), "job")
	cancel()
	if err := <-waiting; !errors.Is(err, context.Canceled) || errors.Is(err, distlock.ErrUnavailable) {
		t.Errorf("got %v", err)
	}
	shows(t, s.direct, waitsInServer, "0")
}

func (s txFixture) followsTheLockersKeys(t *testing.T) {
	tx := s.begin(t, pgx.ReadCommitted)
	for name, option := range map[string]distlock.Option{
		"job":    distlock.WithPrefix("billing"),
		"42":     distlock.WithPrefix(""),
		"mapped": pglock.WithKeys(func(string) (int64, error) { return -7, nil }),
	} {
		locker := locktest.Open(t, s.directURL, option)
		locktest.Must(t, pglock.LockTx(t.Context(), locker, tx, name))
		locktest.Refused(t, locker, name)
		locktest.Cycle(t, s.locker, name)
	}
}

func (s txFixture) whatEachIsolationLevelSees(t *testing.T) {
	const book, update = `INSERT INTO bookings VALUES (1)`, `UPDATE counter SET n = n + 1`
	for _, c := range []struct {
		level      pgx.TxIsoLevel
		write      string
		sees       int
		failsWith  string
		seatsTaken int64
	}{
		{pgx.ReadCommitted, update, 1, "", 1},
		{pgx.RepeatableRead, book, 0, "", 2},
		{pgx.RepeatableRead, update, 0, "40001", 1},
		{pgx.Serializable, book, 0, "40001", 1},
	} {
		ctx := locktest.Within(t, locktest.Timeout)
		exec(t, s.direct, `DELETE FROM bookings`)
		first, second := s.begin(t, c.level), s.begin(t, c.level)
		locktest.Must(t, pglock.LockTx(ctx, s.locker, first, "seat"))
		waiting := s.queue(ctx, t, second, "seat")
		locktest.Succeeds(first.Exec(ctx, `SELECT FROM bookings;`+book+`;`+update))(t)
		locktest.Must(t, first.Commit(ctx))
		locktest.Must(t, <-waiting)

		var seen int
		locktest.Must(t, second.QueryRow(ctx, `SELECT count(*) FROM bookings`).Scan(&seen))
		_, err := second.Exec(ctx, c.write)
		err = errors.Join(err, second.Commit(ctx))
		if taken := number(t, s.direct, `SELECT count(*) FROM bookings`); seen != c.sees || stateOf(err) != c.failsWith || taken != c.seatsTaken {
			t.Errorf("%+v: it saw %d bookings and left %d: %v", c, seen, taken, err)
		}
	}
}

func (s txFixture) endsWithItsSavepoint(t *testing.T) {
	nested := locktest.Succeeds(s.begin(t, pgx.ReadCommitted).Begin(t.Context()))(t)
	locktest.Must(t, pglock.LockTx(t.Context(), s.locker, nested, "nested"))
	locktest.Refused(t, s.locker, "nested")
	locktest.Must(t, nested.Rollback(t.Context()))
	locktest.Cycle(t, s.locker, "nested")
}

func (s txFixture) tellsFailuresApart(t *testing.T) {
	ctx := locktest.Within(t, locktest.Timeout)
	isCallers := func(err error) bool {
		return !errors.Is(err, distlock.ErrLocked) && !errors.Is(err, distlock.ErrUnavailable)
	}
	first, impatient := s.holder(t, "a"), s.begin(t, pgx.ReadCommitted)
	locktest.Succeeds(impatient.Exec(ctx, `SET LOCAL lock_timeout = '20ms'`))(t)
	wantLocked(t, pglock.LockTx(ctx, s.locker, impatient, "a"))
	if err := pglock.TryLockTx(ctx, s.locker, impatient, "free"); stateOf(err) != "25P02" || !isCallers(err) {
		t.Errorf("in a transaction that has failed: %v", err)
	}
	locktest.Must(t, impatient.Rollback(ctx))
	if err := pglock.LockTx(ctx, s.locker, impatient, "free"); !errors.Is(err, pgx.ErrTxClosed) || !isCallers(err) {
		t.Errorf("in a transaction that has ended: %v", err)
	}

	second := s.holder(t, "b")
	waiting := s.queue(ctx, t, second, "a")
	if err := errors.Join(pglock.LockTx(ctx, s.locker, first, "b"), <-waiting); stateOf(err) != "40P01" || !isCallers(err) {
		t.Errorf("a deadlock: %v", err)
	}

	cut := s.begin(t, pgx.ReadCommitted)
	locktest.Succeeds(s.direct.Exec(ctx, `SELECT pg_terminate_backend($1, 5000)`, cut.Conn().PgConn().PID()))(t)
	if err := pglock.TryLockTx(ctx, s.locker, cut, "free"); !errors.Is(err, distlock.ErrUnavailable) {
		t.Errorf("on a connection that was closed: %v", err)
	}
}

func (s txFixture) refusesBadInput(t *testing.T) {
	ctx, tx := t.Context(), s.begin(t, pgx.ReadCommitted)
	for want, err := range map[string]error{
		"invalid lock name: it has 0 bytes":    pglock.LockTx(ctx, s.locker, tx, ""),
		"invalid lock name: it has 1025 bytes": pglock.TryLockTx(ctx, s.locker, tx, strings.Repeat("j", 1025)),
		"invalid lock name: with an empty":     pglock.LockTx(ctx, locktest.Open(t, s.directURL+"&prefix="), tx, "job"),
		"not Postgres, or it is a move":        pglock.LockTx(ctx, locktest.Open(t, "mem://"), tx, "job"),
		"the Locker or":                        pglock.LockTx(ctx, nil, tx, "job"),
		"transaction is nil":                   pglock.LockTx(ctx, s.locker, nil, "job"),
	} {
		if err == nil || !strings.Contains(err.Error(), want) || errors.Is(err, distlock.ErrInvalidName) != strings.HasPrefix(want, "invalid") {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	locktest.Must(t, tx.Commit(ctx))
}
