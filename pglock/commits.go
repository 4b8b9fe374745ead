package pglock

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/tasks"
)

const (
	probeInterval = 250 * time.Millisecond
	// unreplicatedKey marks a connection on which a commit has stopped waiting for the standby.
	unreplicatedKey = "distlock.unreplicated"

	// awaitsStandby looks for a commit like this Locker's that has been waiting for $1 microseconds or more.
	awaitsStandby = `SELECT EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep'
		AND application_name = current_setting('application_name') AND query_start <= now() - $1::bigint * interval '1 us')`
)

var (
	errStandbyAway  = fmt.Errorf("%w: commits are waiting for the synchronous standby", driver.ErrUnavailable)
	errUnreplicated = fmt.Errorf("%w: a commit was cancelled before the synchronous standby had it", driver.ErrUnavailable)
)

// A commitWatch keeps the pool from filling the server while the synchronous standby is away.
//
// A backend that waits for the standby does not notice that its client has left. So after a commit
// has been abandoned, new connections are made one at a time, and are closed while such a backend
// still waits. They take the place of the connection that listens.
type commitWatch struct {
	abandoned     atomic.Pointer[time.Time] // nil once no abandoned commit waits
	stopListening atomic.Pointer[context.CancelFunc]
	probing       tasks.Mutex
}

// abandon notes that a request, which may be waiting for the standby, has been interrupted.
func (w *commitWatch) abandon() {
	w.abandoned.Store(new(time.Now()))
	if stop := w.stopListening.Load(); stop != nil {
		(*stop)()
	}
}

// beginProbe must come before a connection is acquired, and end after.
func (w *commitWatch) beginProbe(ctx context.Context) (end func(error), err error) {
	if w.abandoned.Load() == nil {
		return func(error) {}, nil
	}
	if err := w.probing.Lock(ctx); err != nil {
		return nil, err
	}
	return func(err error) {
		if errors.Is(err, errStandbyAway) {
			time.AfterFunc(probeInterval, w.probing.Unlock)
		} else {
			w.probing.Unlock()
		}
	}, nil
}

// check refuses a new connection while an abandoned commit may be waiting.
func (w *commitWatch) check(ctx context.Context, conn *pgx.Conn) error {
	abandoned := w.abandoned.Load()
	if abandoned == nil {
		return nil
	}
	var waits bool
	if err := conn.QueryRow(ctx, awaitsStandby, time.Since(*abandoned).Microseconds()).Scan(&waits); err != nil {
		return err
	} else if waits {
		return errStandbyAway
	}
	w.abandoned.CompareAndSwap(abandoned, nil)
	return nil
}

// noteCancelledCommit catches the only sign of a wait for the standby that was cancelled, which is a warning.
// A statement_timeout can do that to a commit inside a procedure.
func noteCancelledCommit(conn *pgconn.PgConn, notice *pgconn.Notice) {
	if notice.Routine == "SyncRepWaitForLSN" {
		conn.CustomData()[unreplicatedKey] = true
	}
}
