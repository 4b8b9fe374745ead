package distlock

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/lazy"
	"github.com/distlock/distlock/internal/memo"
)

const (
	// If a caller's context ends after the store has been silent for outageThreshold,
	// the error matches ErrUnavailable too.
	outageThreshold = 50 * time.Millisecond
	// withdrawalTimeout is how long a caller whose time has run out waits for the release
	// of its claim, so that the claim does not block the next TryLock.
	withdrawalTimeout = 250 * time.Millisecond
)

// A mutex is a name, a mode and options. The state of the lock is in the Locker's queues.
type mutex struct {
	locker *Locker
	target
	lockConfig
	lead   bool // it belongs to a call of Lead
	served bool // the store has given that call the lock, or has said that it is taken
}

// A target is what a claim is for.
type target struct {
	name string
	once bool // the lock guards a stored result
	mode driver.Mode
}

func newMutex(l *Locker, name string, options []LockOption) *mutex {
	m := &mutex{locker: l, target: target{name: name}}
	for _, option := range options {
		option(&m.lockConfig)
	}
	if err := format.CheckName(name); err != nil {
		m.err = err
	}
	if key := memo.Requested(m.keyRequest); key != nil {
		m.guard(key)
	}
	return m
}

// checkOffered refuses a target that the store lacks. It can tell only once the Locker has connected.
func (t target) checkOffered(store *lazy.Store) error {
	switch {
	case store == nil:
	case t.once && store.Guarantees.ResultBytes == 0:
		return failure.Unsupported("place for results")
	case t.mode.Permits > 0 && !store.Guarantees.Permits:
		return failure.Unsupported("semaphores")
	case t.mode == driver.Mode{Shared: true} && !store.Guarantees.Readers:
		return failure.Unsupported("readers")
	}
	return nil
}

// check returns the mistake in the mutex's name, mode or options.
func (m *mutex) check() error { return cmp.Or(m.err, m.checkOffered(m.locker.conn.Current())) }

// guard makes m the lock of the result that is kept under its name, and fills in key.
func (m *mutex) guard(key *memo.Key) {
	m.once = true
	*key = memo.Key{Store: m.locker.results, Name: m.name, Err: m.check(), Try: m.try, Wait: m.wait}
	key.WithLock = func(ctx context.Context, fn func(context.Context, int64) error) error {
		m.wait = key.Wait
		return m.do(ctx, func(ctx context.Context) error { return fn(ctx, leaseIn(ctx).token) }, key.Try)
	}
}

func (m *mutex) Lock(ctx context.Context) (*Lease, error) { return m.acquire(ctx, false, false) }

func (m *mutex) TryLock(ctx context.Context) (*Lease, error) { return m.acquire(ctx, true, false) }

func (m *mutex) do(ctx context.Context, fn func(context.Context) error, try bool) error {
	// Cancelling a context calls methods of its parent, and a lease is cancelled under
	// the Locker's mutex. With this context in between, the parent is never the user's.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	lease, err := m.acquire(ctx, try, true)
	if err != nil {
		return err
	}
	return lease.run(ctx, fn)
}

func (m *mutex) acquire(ctx context.Context, try, inDo bool) (*Lease, error) {
	if err := m.check(); err != nil {
		return nil, failure.Wrap("lock", m.name, err)
	}
	lease := newLease(ctx, m, inDo)
	if err := m.take(ctx, lease, try); err != nil {
		return nil, err
	}
	return lease, nil
}

// take waits for the lock and reports the wait to the hooks. It returns nil once lease is live.
func (m *mutex) take(ctx context.Context, lease *Lease, try bool) (err error) {
	if m.locker.config.hooks != nil {
		began := time.Now()
		lease.report(EventWaiting, 0, nil)
		defer func() {
			if err == nil {
				lease.report(EventAcquired, time.Since(began), nil)
			} else {
				lease.report(EventGaveUp, time.Since(began), err)
			}
		}()
	}
	switch {
	case ctx.Err() != nil:
		err = failure.OfContext(ctx)
	case lease.waitsForItself(ctx):
		err = errSelfWait
	default:
		err = m.await(ctx, &waiter{lease: lease, try: try || m.try, wake: make(chan struct{}, 1)})
	}
	if err == nil && lease.inDo && ctx.Err() != nil {
		// The grant crossed a cancellation, so the function must not start.
		err = failure.OfContext(ctx)
		m.locker.mu.Lock()
		if lease.unlockLocked(time.Now()) {
			lease.claim.sendReleaseLocked()
		}
		m.locker.mu.Unlock()
	}
	if failure.IsContextError(err) {
		err = failure.Join(err, m.locker.conn.Failure())
	}
	return failure.Wrap("lock", m.name, err)
}

// await puts w in a queue, and polls the store whenever w is at the front. It returns nil once w has its lease.
func (m *mutex) await(ctx context.Context, w *waiter) error {
	l := m.locker
	timeout := m.wait
	if w.try {
		timeout = l.config.Timeout
	}
	waiting := ctx
	if timeout > 0 {
		var cancel context.CancelFunc
		waiting, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}

	l.mu.Lock()
	if l.closing {
		l.mu.Unlock()
		return ErrClosed
	}
	if err := firstQueueLocked(l, m.target).enqueueLocked(w); err != nil {
		l.mu.Unlock()
		return err
	}
	began := time.Now()
	for ended := false; w.place != nil && !ended; {
		if m.lead && errors.Is(w.queue.reason, ErrLocked) {
			m.served = true
		}
		c, due := w.queue.nextPollLocked(w)
		l.mu.Unlock()
		if c == nil {
			select {
			case <-w.wake:
			case <-due:
			case <-waiting.Done():
				ended = true
			}
			l.mu.Lock()
		} else {
			answer := c.poll(waiting, !w.try)
			l.mu.Lock()
			w.queue.applyLocked(w, answer)
			ended = answer.callerGone
		}
	}
	q := w.queue
	timedOut, reason, own := w.place != nil, q.reason, q.claim
	if timedOut {
		q.dequeueLocked(w, errNoAnswer)
	}
	if w.err == nil {
		l.mu.Unlock()
		return nil
	}
	q.advanceLocked()
	withdrawn := own != nil && own.state == claimReleased
	l.mu.Unlock()

	switch {
	case timedOut && ctx.Err() != nil:
		if reason == nil && time.Since(began) >= outageThreshold {
			reason = errNoAnswer
		}
		if errors.Is(reason, ErrLocked) {
			reason = nil
		}
		return failure.Join(failure.OfContext(ctx), reason)
	case timedOut && reason != nil:
		w.err = reason
	}
	// A claim that the store has turned down may still stand in its queue, where it would turn others down.
	if withdrawn && !errors.Is(w.err, ErrUnavailable) && !errors.Is(w.err, ErrClosed) {
		limit := l.config.Timeout
		if timedOut {
			limit = withdrawalTimeout
		}
		_ = own.awaitRelease(ctx, limit) // a slow release goes on in the background
	}
	return w.err
}
