package distlock

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/distlock/distlock/internal/failure"
)

// leadPause is the longest pause of Lead after the store has refused it.
const leadPause = 2 * time.Second

// Lead runs fn while this process holds the lock on name, and queues again each
// time the lock is lost. fn's context ends with the lock, with ctx, and at Shutdown or Close.
// The lock is renewed until fn has returned and is released just after, so the next
// leader does not wait for the TTL. Two leaders overlap only if a leader goes on after
// losing the lock: because it is frozen or slow to stop, or the store dropped the lock early.
//
// Lead returns fn's result if fn returns of its own accord. Otherwise its error
// matches that of ctx, or [ErrClosed], and any other error that fn returned then.
//
// If the store refuses the very first request, as for a wrong password, Lead returns that
// error. Once it has held the lock or found it taken, it logs a refusal and tries again.
func (l *Locker) Lead(ctx context.Context, name string, fn func(context.Context) error, options ...LockOption) error {
	m := newMutex(l, name, options)
	m.lead = true
	ctx, cancel := context.WithCancel(ctx) // for the same reason as in mutex.do
	defer cancel()
	for {
		lease, err := m.campaign(ctx)
		if err != nil {
			return err
		}
		interruption, err := lease.serveTerm(ctx, fn)
		switch {
		case interruption == nil:
			return err
		case ctx.Err() != nil:
			return failure.Wrap("lead", name, failure.Join(failure.OfContext(ctx), err))
		case !errors.Is(interruption, ErrLost):
			return failure.Wrap("lead", name, failure.Join(interruption, err))
		}
		l.config.Logger.Info("distlock: no longer the leader, and queueing again", "name", name, "error", err)
	}
}

// campaign waits for the lock, also through the refusals of a store that has served this call before.
func (m *mutex) campaign(ctx context.Context) (*Lease, error) {
	for {
		lease, err := m.acquire(ctx, false, true)
		m.served = m.served || err == nil
		final := func(reason error) bool { return errors.Is(err, reason) }
		if err == nil || !m.served || ctx.Err() != nil ||
			slices.ContainsFunc([]error{ErrClosed, ErrLocked, ErrUnavailable, ErrCapacity}, final) {
			return lease, err
		}
		m.locker.config.Logger.Warn("distlock: the store refused a candidate for leader, which will try again",
			"name", m.name, "error", err)
		select {
		case <-time.After(failure.Backoff(math.MaxInt, leadPause)):
		case <-ctx.Done():
		case <-m.locker.accepting.Done():
		}
	}
}
