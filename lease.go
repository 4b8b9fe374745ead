package distlock

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock/internal/failure"
)

// doReleaseTimeout is how long Do waits for the release before it returns.
const doReleaseTimeout = time.Second

// A leaseState only moves down this list, and may skip steps. [Lease.moveToLocked] makes every move.
type leaseState uint8

const (
	leasePending  leaseState = iota // not granted yet
	leaseLive                       // the holder may work
	leaseClosing                    // Close has ended the context, but the hold still stands
	leaseLost                       // it was not renewed, the store dropped it, or it passed its maximum hold
	leaseClosed                     // Close has released the hold
	leaseUnlocked                   // the holder has called Unlock, or its function has returned
)

// A Lease is one acquisition of a lock. It is renewed in the background until
// it is unlocked or lost.
type Lease struct {
	mutex  *mutex
	ctx    leaseContext
	cancel context.CancelCauseFunc
	outer  *Lease // the lease in whose context this one was asked for

	// The function of Do or Lead gets work, which also ends with the caller's context.
	inDo     bool
	work     leaseContext
	stopWork context.CancelCauseFunc

	// The lease of a MultiMutex is a whole. It has no claim, and one part for each name.
	whole *Lease
	parts []*Lease

	// These are set at the grant, and never change afterwards.
	claim *claim
	token int64
	began time.Time

	limit atomic.Int64 // when WithMaxHold ends the lease, counted from the Locker's epoch; 0 for never

	// The Locker's mutex guards these.
	state      leaseState
	err        error // why the lease did not last until Unlock
	limitTimer *time.Timer
}

// newLease prepares the lease that a waiter will get, so that a grant has nothing to build.
func newLease(ctx context.Context, m *mutex, inDo bool) *Lease {
	lease := &Lease{mutex: m, outer: leaseIn(ctx), inDo: inDo}
	lease.ctx, lease.cancel = newLeaseContext(context.WithoutCancel(ctx), lease)
	if inDo {
		lease.work, lease.stopWork = newLeaseContext(ctx, lease)
	}
	return lease
}

// Context ends when the lease does, with the cause [ErrUnlocked], [ErrLost] or
// [ErrClosed]. Its Err method reads the clock, so a process that was frozen
// sees the loss as soon as it wakes. A derived context follows a moment later.
// The exception is a suspended machine, where Go's monotonic clock may stop.
func (lease *Lease) Context() context.Context { return &lease.ctx }

// Token returns the fencing token, which is greater than that of every earlier
// lease on the name. A resource that refuses tokens older than the newest it
// has seen is safe from a holder that was paused. Tokens are not consecutive,
// and the token is 0 for a reader, a permit or a MultiMutex, or if the backend has none.
func (lease *Lease) Token() int64 { return lease.token }

// Unlock ends the lease and releases the lock, even if ctx has ended. ctx bounds
// only the wait for the store's answer, and may be the lease's own context.
// After a context error, [ErrUnavailable] or the store's refusal, the release is
// retried in the background.
//
// Unlock returns [ErrLost] if the lease did not last, and [ErrClosed] if Close
// released it. It never touches another holder's lock, and calling it again is harmless.
func (lease *Lease) Unlock(ctx context.Context) error {
	return failure.Wrap("unlock", lease.mutex.name, lease.unlock(ctx, lease.mutex.locker.config.Timeout*2))
}

// moveToLocked changes the state, and reports false if the lease has already
// reached or passed that state. Only leaseLost takes a cause.
func (lease *Lease) moveToLocked(next leaseState, cause error) bool {
	if next <= lease.state {
		return false
	}
	l := lease.mutex.locker
	lease.state = next
	switch next {
	case leaseLive:
		if lease.inDo {
			l.running++
		}
	case leaseClosing:
		lease.endLocked(ErrClosed)
	case leaseLost:
		lease.err = cause
		lease.endLocked(ErrLost) // callers compare context.Cause with ==
		if lease.claim != nil {
			lease.reportLocked(EventLost, 0, cause)
		}
		for _, part := range lease.parts {
			part.revokeLocked(cause, l.config.TTL)
		}
	case leaseClosed:
		lease.err = cmp.Or(lease.err, ErrClosed)
		lease.reportLocked(EventReleased, time.Since(lease.began), lease.err)
	case leaseUnlocked:
		lease.endLocked(ErrUnlocked)
		stopTimer(lease.limitTimer)
		if lease.inDo {
			l.running--
			l.signalCloseLocked()
		}
	}
	if lease.whole != nil && next <= leaseLost {
		lease.whole.moveToLocked(next, cause)
	}
	return true
}

func (lease *Lease) endLocked(cause error) {
	lease.cancel(cause)
	if lease.inDo {
		lease.stopWork(cause)
	}
}

// beginLocked makes the lease the live one of a held claim.
func (lease *Lease) beginLocked(c *claim, now time.Time) {
	lease.claim, lease.began, c.lease = c, now, lease
	if c.sequence > 0 && !lease.mutex.mode.Shared {
		lease.token = c.sequence*tokensPerHold + int64(c.handoffs)
	}
	lease.moveToLocked(leaseLive, nil)
	if whole := lease.whole; whole != nil {
		whole.parts = append(whole.parts, lease)
	}
	lease.startLimitLocked(now)
}

func (lease *Lease) startLimitLocked(now time.Time) {
	if maxHold := lease.mutex.maxHold; maxHold > 0 {
		elapsed := now.Sub(lease.mutex.locker.epoch)
		lease.limit.Store(int64(elapsed + min(maxHold, math.MaxInt64-elapsed)))
		lease.limitTimer = time.AfterFunc(maxHold, lease.checkTime)
	}
}

// nestedLocked reports whether the caller that asked for this lease holds another lease of the same Locker.
func (lease *Lease) nestedLocked() bool {
	for outer := lease.outer; outer != nil; outer = outer.outer {
		if outer.mutex.locker == lease.mutex.locker && outer.holdsLocked() {
			return true
		}
	}
	return lease.whole != nil && lease.whole.holdsLocked()
}

// holdsLocked reports whether the lease has taken a lock that is not unlocked yet.
func (lease *Lease) holdsLocked() bool {
	return lease.state != leasePending && lease.state != leaseUnlocked
}

// checkTime ends the lease if its time is up, without waiting for a timer.
func (lease *Lease) checkTime() {
	for _, part := range lease.parts {
		part.checkTime()
	}
	if lease.claim == nil {
		return
	}
	if now := time.Now(); lease.claim.overdue(now) || lease.pastLimit(now) {
		l := lease.mutex.locker
		l.mu.Lock()
		defer l.mu.Unlock()
		lease.checkTimeLocked(now)
	}
}

func (lease *Lease) checkTimeLocked(now time.Time) {
	c := lease.claim
	c.checkTimeLocked(now)
	if lease.pastLimit(now) {
		lease.revokeLocked(fmt.Errorf("%w: held for longer than its limit of %v", ErrLost, lease.mutex.maxHold),
			c.locker.config.TTL-lease.sinceLimit(now))
	}
}

func (lease *Lease) pastLimit(now time.Time) bool {
	return lease.limit.Load() != 0 && lease.sinceLimit(now) >= 0
}

func (lease *Lease) sinceLimit(now time.Time) time.Duration {
	return now.Sub(lease.mutex.locker.epoch) - time.Duration(lease.limit.Load())
}

// revokeLocked ends a lease whose hold still stands. The holder has the grace period to stop and unlock.
func (lease *Lease) revokeLocked(cause error, grace time.Duration) {
	if lease.moveToLocked(leaseLost, cause) {
		stopTimer(lease.limitTimer)
		lease.limitTimer = time.AfterFunc(grace, lease.claim.release)
	}
}

// run calls fn and then unlocks. ctx bounds the wait for the release.
func (lease *Lease) run(ctx context.Context, fn func(context.Context) error) (err error) {
	defer func() {
		cause := context.Cause(&lease.work)
		if unlockErr := lease.unlock(ctx, doReleaseTimeout); errors.Is(unlockErr, ErrLost) {
			err = failure.Join(err, failure.Wrap("do", lease.mutex.name, unlockErr))
		} else if failure.IsContextError(err) {
			err = failure.Join(err, cause)
		}
	}()
	return fn(&lease.work)
}

// serveTerm returns why fn was told to stop, if it was, and its error.
func (lease *Lease) serveTerm(ctx context.Context, fn func(context.Context) error) (interruption, err error) {
	// The process may exit as soon as Lead returns, so the release is awaited even at a shutdown.
	err = lease.run(context.WithoutCancel(ctx), func(term context.Context) error {
		defer func() { interruption = context.Cause(term) }()
		return fn(term)
	})
	return interruption, err
}

// unlock ends the lease, and waits up to timeout for the store to confirm.
func (lease *Lease) unlock(ctx context.Context, timeout time.Duration) error {
	l, c := lease.mutex.locker, lease.claim
	if c == nil {
		return lease.unlockParts(ctx, timeout)
	}
	wasLive := ctx.Err() == nil

	l.mu.Lock()
	now := time.Now()
	first := lease.state < leaseClosed
	mine := lease.unlockLocked(now)
	stale, handedOff := lease.err, c.lease != lease
	l.mu.Unlock()
	if first && l.config.hooks != nil {
		defer func() { lease.report(EventReleased, now.Sub(lease.began), stale) }()
	}
	if handedOff {
		return nil
	}

	ctx, cancel := outliveUnlock(ctx, wasLive)
	defer cancel()
	// After errNotRenewed the store is not answering, and the result is ErrLost in any case.
	if mine && ctx.Err() == nil && !errors.Is(stale, errNotRenewed) {
		c.sendRelease(ctx, min(timeout, l.config.Timeout))
	} else if mine {
		l.mu.Lock()
		c.sendReleaseLocked()
		l.mu.Unlock()
	}
	if stale != nil {
		return stale
	}
	err := c.awaitRelease(ctx, timeout-time.Since(now))
	if first && errors.Is(err, ErrLost) {
		stale = err
		lease.report(EventLost, 0, err)
	}
	return err
}

// unlockLocked marks the lease unlocked, and reports whether the caller must release its claim.
func (lease *Lease) unlockLocked(now time.Time) bool {
	c := lease.claim
	lease.checkTimeLocked(now)
	if !lease.moveToLocked(leaseUnlocked, nil) || lease.err == nil && c.queue.handOffLocked(now) {
		return false
	}
	return c.beginReleaseLocked()
}

// unlockParts ends the context of a MultiMutex's lease, and only then releases its parts.
func (lease *Lease) unlockParts(ctx context.Context, timeout time.Duration) error {
	wasLive := ctx.Err() == nil
	lease.checkTime()
	l := lease.mutex.locker
	l.mu.Lock()
	lease.moveToLocked(leaseUnlocked, nil)
	l.mu.Unlock()
	ctx, cancel := outliveUnlock(ctx, wasLive)
	defer cancel()
	results := make([]error, len(lease.parts))
	var releasing sync.WaitGroup
	for i, part := range lease.parts {
		releasing.Go(func() { results[i] = part.unlock(ctx, timeout) })
	}
	releasing.Wait()
	if i := slices.IndexFunc(results, func(err error) bool { return errors.Is(err, ErrLost) }); i >= 0 {
		return results[i]
	}
	return cmp.Or(results...)
}

// outliveUnlock returns a live context in place of one that this very Unlock has ended.
// That happens when the caller passes a context derived from the lease.
func outliveUnlock(ctx context.Context, wasLive bool) (context.Context, context.CancelFunc) {
	if !wasLive || ctx.Err() == nil || !errors.Is(context.Cause(ctx), ErrUnlocked) {
		return ctx, func() {}
	}
	if deadline, limited := ctx.Deadline(); limited {
		return context.WithDeadline(context.WithoutCancel(ctx), deadline)
	}
	return context.WithoutCancel(ctx), func() {}
}

// report runs the hooks.
func (lease *Lease) report(kind EventKind, duration time.Duration, err error) {
	if lease.mutex.locker.config.hooks != nil {
		lease.runHooks(lease.event(kind, duration, err))
	}
}

// reportLocked runs the hooks in the background, because a hook that blocks must not stall the Locker.
func (lease *Lease) reportLocked(kind EventKind, duration time.Duration, err error) {
	if l := lease.mutex.locker; l.config.hooks != nil && l.life.Err() == nil {
		event := lease.event(kind, duration, err)
		l.goroutines.Go(func() { lease.runHooks(event) })
	}
}

func (lease *Lease) event(kind EventKind, duration time.Duration, err error) Event {
	m, at := lease.mutex, time.Now()
	if kind == EventReleased { // the hold ended before the store answered
		at = lease.began.Add(duration)
	}
	return Event{Kind: kind, Name: m.name, Shared: m.mode.Shared, Once: m.once, Time: at, Token: lease.token, Duration: duration, Err: err}
}

func (lease *Lease) runHooks(event Event) {
	if lease.mutex.internal {
		return
	}
	ctx := context.WithoutCancel(lease.ctx.Context)
	for _, hook := range lease.mutex.locker.config.hooks {
		hook(ctx, event)
	}
}
