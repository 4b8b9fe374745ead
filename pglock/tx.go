package pglock

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/dialer"
	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/leases"
	"github.com/distlock/distlock/internal/sqlstore"
	"github.com/distlock/distlock/internal/tasks"
)

// LockTx waits for the lock of that name, and holds it until tx ends. It
// excludes other transactions, and the leases of every Locker that has the
// prefix or the keys of locker, in any mode. tx must be in locker's database, and may go
// through a pooler in transaction mode. A Locker of a move is refused. A lazy Locker connects first.
//
// There is no lease, TTL or token: the lock and the writes end together. Under
// REPEATABLE READ, tx does not see what the holder before it wrote, because its
// snapshot is older than the wait. See docs/fencing.md.
//
// A lock_timeout that runs out is [distlock.ErrLocked]. It does not bound the wait for a holder that
// has no advisory lock, such as one in lease mode, or for the end of a grace period.
// Roll back after any error.
func LockTx(ctx context.Context, locker *distlock.Locker, tx pgx.Tx, name string) error {
	return lockTx(ctx, locker, tx, name, true)
}

// TryLockTx is [LockTx], but returns [distlock.ErrLocked] if it would have to
// wait, and [distlock.ErrUnavailable] during a grace period. tx is still usable after those errors.
func TryLockTx(ctx context.Context, locker *distlock.Locker, tx pgx.Tx, name string) error {
	return lockTx(ctx, locker, tx, name, false)
}

// seesLeases is true if each statement of the transaction sees the latest rows of the table $2.
const seesLeases = `, coalesce(current_setting('transaction_isolation') = 'read committed'
	AND NOT current_setting('transaction_read_only')::bool
	AND to_regclass('distlock_leases') = $2::oid AND has_table_privilege($2::oid, 'SELECT') AND has_table_privilege(to_regclass('distlock_epoch'), 'SELECT')
	AND has_sequence_privilege(to_regclass('distlock_tokens'), 'USAGE'), false)`

func lockTx(ctx context.Context, locker *distlock.Locker, tx pgx.Tx, name string, wait bool) (err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("distlock: lock %.80q in a transaction: %w", name, err)
		}
	}()
	if locker == nil || tx == nil {
		return errors.New("the Locker or the transaction is nil")
	}
	if locker.Driver() == nil {
		if err := locker.Ping(ctx); locker.Driver() == nil {
			return err
		}
	}
	var s *store
	d, _ := locker.Driver().(*sqlstore.Driver)
	if d != nil {
		s, _ = d.Server.(*store)
	}
	if s == nil {
		return errors.New("the Locker's store is not Postgres, or it is a move (OLD -> NEW), and a transaction's lock would not exclude holders on the move's other store: " +
			"give a Locker from pglock.New or from one postgres:// URL, or take a lease and write through package fence")
	}
	if err := format.CheckName(name); err != nil {
		return err
	}
	key, err := s.Key(driver.Request{Name: name})
	if err != nil {
		return err
	}
	record, _ := d.Records.Key(name, false) // it fails only if s.Key does
	if wait {
		return s.takeInTx(ctx, d, tx, `pg_advisory_xact_lock($1::bigint) IS NOT NULL`, key, record, true)
	}
	var failed error
	err = pgx.BeginFunc(ctx, tx, func(savepoint pgx.Tx) error { // which gives the key back after a refusal
		failed = s.takeInTx(ctx, d, savepoint, `pg_try_advisory_xact_lock($1::bigint)`, key, record, false)
		return failed
	})
	if failed != nil || err == nil {
		return failed
	}
	return classifyInTx(ctx, err)
}

// takeInTx takes the key, and then waits until the record has no holder and no grace period runs. A holder may lack the
// key, in lease mode or if its connection has ended. No further claim can become one meanwhile.
func (s *store) takeInTx(ctx context.Context, d *sqlstore.Driver, tx pgx.Tx, take, key, record string, wait bool) error {
	var held, sees bool
	// This mode prepares nothing, so a pooler has nothing to lose.
	if err := tx.QueryRow(ctx, `SELECT `+take+seesLeases, pgx.QueryExecModeExec, key, s.leasesTable.Load()).Scan(&held, &sees); err != nil {
		return classifyInTx(ctx, err)
	}
	if !held {
		return distlock.ErrLocked
	}
	// The Locker's connections are the second choice, because waiting transactions may have filled a pooler.
	read := func(conn *pgx.Conn) ([]txView, error) {
		return query(ctx, conn, scanTxView, readTxView, []byte(sqlstore.MarkerKey(s.config)), []byte(record))
	}
	for polls := 0; ; polls++ {
		var (
			view txView
			err  error
		)
		if !sees {
			err = s.use(ctx, true, func(conn *pgx.Conn) (err error) { view, err = first(read(conn)); return err })
		} else if view, err = first(read(tx.Conn())); err != nil {
			return classifyInTx(ctx, err)
		}
		if err == nil && view.held {
			err = distlock.ErrLocked
		} else if err == nil && d.Check != nil {
			err = d.Check(ctx, view.Evidence)
		}
		if !wait || !errors.Is(err, distlock.ErrLocked) && !errors.Is(err, distlock.ErrUnavailable) {
			return err
		}
		if !tasks.Sleep(ctx, failure.Backoff(polls, sqlstore.LongestPoll)) {
			return ctx.Err()
		}
	}
}

const readTxView = `SELECT ` + evidence + `, (SELECT value FROM distlock_leases WHERE key = $2::bytea)`

// A txView is what a transaction must know before it goes ahead.
type txView struct {
	driver.Evidence
	held bool
}

func scanTxView(row pgx.CollectableRow) (view txView, _ error) {
	var marker, value []byte
	if err := row.Scan(&view.Epoch, &marker, &view.Position, &view.Now, &value); err != nil {
		return view, err
	}
	line, err := leases.Claimants(leases.Record{Value: string(value)}, view.Now)
	view.Marker, view.held = string(marker), slices.ContainsFunc(line, func(c driver.Claimant) bool { return c.Held })
	return view, err
}

// classifyInTx is like classify, except that the transaction's own errors, such as a deadlock, are not outages.
func classifyInTx(ctx context.Context, err error) error {
	switch state := sqlState(err); {
	case errors.Is(err, pgx.ErrTxClosed), ctx.Err() != nil && errors.Is(err, ctx.Err()):
		return err
	case tasks.Ended(ctx):
		return fmt.Errorf("%w: %w", ctx.Err(), err)
	case state == lockTimedOut:
		return fmt.Errorf("%w: %w", distlock.ErrLocked, err)
	case state == outOfMemory:
		return fmt.Errorf("%w: %w; raise the server's max_locks_per_transaction", distlock.ErrCapacity, err)
	case state == "", strings.HasPrefix(state, "08"), strings.HasPrefix(state, "57P"):
		return dialer.Failure(err)
	}
	return err
}
