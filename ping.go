package distlock

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"

	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/lazy"
)

// Ping asks the store now whether it can grant a lock, by taking and releasing one
// of its own. It returns [ErrUnavailable] if the store cannot serve, or the cause if
// the store refuses. It gives up after about half the TTL, which is 1 s to 5 s. Hooks do not see it.
// It succeeds during a grace period, although other locks are not granted then.
func (l *Locker) Ping(ctx context.Context) error {
	err := l.request(ctx, l.config.Timeout, func(ctx context.Context, store *lazy.Store) error {
		probe := l.probe(probeName(), store.Guarantees.ResultBytes > 0)
		lease, err := probe.TryLock(ctx)
		switch {
		case err == nil:
			_ = lease.unlock(ctx, doReleaseTimeout) // a slow release goes on in the background
			return nil
		case errors.Is(err, ErrCapacity) && store.Guarantees.Inspection: // a Locker that is at its cap is busy, not broken
			_, err = store.Inspector.Inspect(ctx, probe.name)
			return err
		}
		return errors.Unwrap(err) // the probe's name would only puzzle the caller
	})
	if l.conn.Current() == nil && errors.Is(err, ErrUnavailable) { // so no claim has met the outage
		var failing bool
		l.outage.note(&failing, err)
		l.outage.forget(&failing)
	}
	if errors.Is(err, context.DeadlineExceeded) {
		err = failure.Join(err, ErrUnavailable)
	}
	if err != nil {
		return fmt.Errorf("distlock: ping: %w", err)
	}
	return nil
}

// probeName is a number, because an empty prefix on Postgres allows no other name.
func probeName() string { return strconv.FormatInt(rand.Int64(), 10) }

// probe returns a lock for the library's own use. The lock of a result is unrelated to users' names,
// and works with any prefix.
func (l *Locker) probe(name string, once bool) *mutex {
	m := newMutex(l, name, []LockOption{asInternal})
	m.once = once
	return m
}
