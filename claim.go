package distlock

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/tasks"
)

// A claimState only moves down this list, and may skip steps.
type claimState uint8

const (
	claimWaiting claimState = iota
	claimHolding
	claimExpired  // no longer valid, but the store may not have let it go yet
	claimReleased // being released, or released
)

var (
	errNoAnswer   = fmt.Errorf("%w: no answer in time", ErrUnavailable)
	errDropped    = fmt.Errorf("%w: the store no longer has it", ErrLost)
	errNotRenewed = fmt.Errorf("%w: it could not be renewed in time", ErrLost)
)

// A claim is the core's record of one request for a lock in the store. It serves one
// waiter after another, and once it holds, one lease after another. The Locker's mutex
// guards it, except for validUntil.
type claim struct {
	locker *Locker
	queue  *queue
	stored driver.Claim // nil before the first Try
	probe  bool
	label  string
	state  claimState

	due       time.Time          // when the next request is to be sent
	heapIndex int                // in the scheduler's heap, or -1
	woken     bool               // Wake was called after the last Try or Renew was sent
	dropped   bool               // Lost was called after the last Try was sent
	failures  int                // requests that have failed in a row
	failing   bool               // the claim keeps an outage from ending
	err       error              // of the latest Renew or Release
	interrupt context.CancelFunc // cancels the Try in flight

	// These are set once the claim holds.
	sequence   int64
	grantedAt  time.Time
	handoffs   int
	yielded    bool         // a local reader or permit is next, so the hold is not handed off
	lease      *Lease       // the latest lease that the hold has served
	expires    time.Time    // when the store may let the hold go; after a reported loss, when the core does
	validUntil atomic.Int64 // expires less the margin, counted from the Locker's epoch; 0 for ever
	expiry     *time.Timer  // fires at validUntil and then at expires, even if a renewal hangs

	// These are set once the release has begun.
	wasHolding  bool
	blocksQueue bool          // it is counted in queue.blockers
	answered    chan struct{} // closed once the store has confirmed or refused the release
	refused     bool          // a refusal has closed answered
}

func newClaimLocked(q *queue) *claim {
	m := q.frontLocked().lease.mutex
	c := &claim{locker: q.locker, queue: q, probe: m.internal, label: m.label, heapIndex: -1}
	q.locker.claims[c] = struct{}{}
	return c
}

// inUseLocked reports whether the claim was granted, and its release has not begun.
func (c *claim) inUseLocked() bool { return c.state == claimHolding || c.state == claimExpired }

// A pollAnswer is the outcome of one Try.
type pollAnswer struct {
	status     driver.Status
	err        error
	at         time.Time
	took       time.Duration
	timedOut   bool // the Try's context ended
	callerGone bool // the waiter's context ended
}

// poll asks the store once for the lock.
func (c *claim) poll(ctx context.Context, wait bool) pollAnswer {
	l := c.locker
	if err := l.gate.enter(ctx, l, newAttempt); err != nil {
		return pollAnswer{err: err, at: time.Now(), callerGone: ctx.Err() != nil}
	}
	defer l.gate.leave()
	began := time.Now()
	bounded, cancel := context.WithTimeout(ctx, l.config.Timeout)
	defer cancel()
	status, err := c.try(bounded, cancel, wait)
	now := time.Now()
	return pollAnswer{
		status: status, err: err, at: now, took: now.Sub(began),
		timedOut: bounded.Err() != nil || errors.Is(err, context.DeadlineExceeded), callerGone: tasks.Ended(ctx),
	}
}

func (c *claim) try(ctx context.Context, interrupt context.CancelFunc, wait bool) (driver.Status, error) {
	l, q, stored := c.locker, c.queue, c.stored
	if stored == nil {
		if l.conn.Current() == nil {
			defer context.AfterFunc(l.accepting, interrupt)()
		}
		store, err := l.conn.Get(ctx)
		if err = cmp.Or(err, q.checkOffered(store)); err != nil {
			return driver.Status{}, err
		}
		stored, err = store.Driver.NewClaim(driver.Request{
			Name: q.name, ID: format.NewClaimID(), Once: q.once, Mode: q.mode, Probe: c.probe, Label: c.label, Listener: c,
		})
		if err != nil {
			return driver.Status{}, err
		}
	}
	l.mu.Lock()
	c.stored, c.interrupt = stored, interrupt
	closing := l.closing
	l.mu.Unlock()
	if closing {
		return driver.Status{}, ErrClosed
	}
	return stored.Try(ctx, wait)
}

// planPollLocked plans a waiting claim's next poll, which is also its heartbeat. The poll
// stays due at once after a Wake, and after a TryLock, which takes no place in the store.
func (c *claim) planPollLocked(now time.Time, asked time.Duration, tookNoPlace bool) {
	if c.woken || tookNoPlace {
		return
	}
	pause := cmp.Or(c.locker.ttl(), c.locker.config.TTL) / 3
	if asked > 0 {
		pause = min(pause, asked)
	}
	c.due = now.Add(pause)
}

// Wake implements [driver.Listener].
func (c *claim) Wake() {
	c.locker.mu.Lock()
	defer c.locker.mu.Unlock()
	c.woken = true
	switch c.state {
	case claimWaiting:
		c.due = time.Time{}
		signal(c.queue.frontLocked().wake)
	case claimHolding:
		c.locker.scheduler.hastenLocked(c, time.Now())
	}
}

// Lost implements [driver.Listener].
func (c *claim) Lost() {
	c.locker.mu.Lock()
	defer c.locker.mu.Unlock()
	c.dropLocked()
}

// yieldLocked stops an exclusive claim from serving local waiters that came after a shared one.
func (c *claim) yieldLocked() {
	c.yielded = true
	if c.state == claimWaiting {
		c.releaseLocked()
	}
}

func (c *claim) holdLocked(now time.Time, status driver.Status) {
	c.state, c.sequence, c.grantedAt, c.failures = claimHolding, status.Sequence, now, 0
	if c.locker.ttl() == 0 {
		return
	}
	c.extendLocked(now, status.Expires)
	if status.Recheck > 0 {
		c.locker.scheduler.hastenLocked(c, now.Add(status.Recheck))
	}
}

// extendLocked records a confirmation, and plans the next renewal for when a third of the TTL has passed.
func (c *claim) extendLocked(now, expires time.Time) {
	l := c.locker
	if expires.After(c.expires) {
		c.expires = expires
	}
	until := c.lessMargin(c.expires)
	c.validUntil.Store(int64(until.Sub(l.epoch)))
	c.setExpiryLocked(until.Sub(now))
	pause := max(c.expires.Sub(now)-l.ttl()*2/3, l.ttl()/100)
	if c.woken { // the store may have changed after it answered
		pause = 0
	}
	l.scheduler.planLocked(c, now.Add(pause))
}

func (c *claim) setExpiryLocked(after time.Duration) {
	if c.expiry == nil {
		c.expiry = time.AfterFunc(after, c.onExpiry)
	} else {
		c.expiry.Reset(after)
	}
}

func (c *claim) lessMargin(expires time.Time) time.Time { return expires.Add(-c.locker.margin()) }

// overdue reports whether the hold's validity has ended. It does not need the mutex.
func (c *claim) overdue(now time.Time) bool {
	until := c.validUntil.Load()
	return until != 0 && int64(now.Sub(c.locker.epoch)) >= until
}

func (c *claim) onExpiry() {
	c.locker.mu.Lock()
	defer c.locker.mu.Unlock()
	now := time.Now()
	c.checkTimeLocked(now)
	if c.state == claimExpired && !now.Before(c.expires) {
		c.releaseLocked()
	}
}

// checkTimeLocked ends a hold whose validity is over. The hold stays in the store
// during the margin, which is the holder's time to stop. Then it is released,
// because on a session that other holds keep alive it would never expire.
func (c *claim) checkTimeLocked(now time.Time) {
	if c.state != claimHolding || !c.overdue(now) {
		return
	}
	c.state = claimExpired
	cause := errNotRenewed
	if c.err != nil {
		cause = fmt.Errorf("%w: %s", cause, c.err.Error())
	}
	c.loseLocked(cause)
	c.locker.scheduler.removeLocked(c)
	c.setExpiryLocked(c.expires.Sub(now))
	if q := c.queue; q.claim == c {
		q.claim, q.reason = nil, errNoAnswer
		q.advanceLocked()
	}
}

// dropLocked acts on the driver's report of a loss. The lease ends at once, but the claim stays
// for the margin, or until Unlock: what is left of the hold may still keep others out while
// the holder stops. The claim also stays in its queue, so the local waiters wait as long.
func (c *claim) dropLocked() {
	c.dropped = true
	if c.state != claimHolding {
		return
	}
	margin := c.locker.margin()
	c.state, c.expires = claimExpired, time.Now().Add(margin)
	c.loseLocked(errDropped)
	c.locker.scheduler.removeLocked(c)
	c.setExpiryLocked(margin)
}

func (c *claim) loseLocked(cause error) {
	c.lease.moveToLocked(leaseLost, cause)
	l := c.locker
	// A logger may block, and must not delay any holder's notice.
	l.goroutines.Go(func() { l.config.Logger.Warn("distlock: lease lost", "name", c.queue.name, "cause", cause) })
}

// beginReleaseLocked takes the claim out of use. If it reports true, the caller must send the release.
func (c *claim) beginReleaseLocked() bool {
	if c.state == claimReleased {
		return false
	}
	q := c.queue
	if q.claim == c {
		q.claim = nil
		q.blockers++
		c.blocksQueue = true
		if q.waiters.Len() == 0 {
			q.reason = nil
		}
	}
	c.wasHolding = c.state == claimHolding
	c.state, c.failures, c.err, c.answered = claimReleased, 0, nil, make(chan struct{})
	c.locker.scheduler.removeLocked(c)
	c.locker.outage.forgetLocked(&c.failing)
	stopTimer(c.expiry)
	c.locker.signalCloseLocked()
	return true
}

func (c *claim) releaseLocked() {
	if c.beginReleaseLocked() {
		c.sendReleaseLocked()
	}
}

func (c *claim) release() {
	c.locker.mu.Lock()
	defer c.locker.mu.Unlock()
	c.releaseLocked()
}

// sendReleaseLocked starts one attempt to release in the background.
func (c *claim) sendReleaseLocked() {
	if l := c.locker; l.life.Err() == nil {
		l.goroutines.Go(func() { c.sendRelease(l.life, l.config.Timeout) })
	} else {
		c.forgetLocked(ErrClosed)
	}
}

// sendRelease makes one attempt, and plans another if that one fails. It never gives
// up, because a claim on a session that other holds keep alive would never expire.
func (c *claim) sendRelease(ctx context.Context, timeout time.Duration) {
	l := c.locker
	var err error
	var cutShort bool
	if c.stored != nil {
		bounded, cancel := context.WithTimeout(ctx, timeout)
		if err = l.gate.enter(bounded, l, releasing); err == nil {
			err = c.stored.Release(bounded)
			l.gate.leave()
		}
		cutShort = err != nil && tasks.Ended(bounded)
		cancel()
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	l.signalCloseLocked()
	if c.blocksQueue {
		c.blocksQueue = false
		c.queue.blockers--
		c.queue.advanceLocked()
	}
	// A first attempt that succeeds may have needed no request, and one that is cut short may have had little time.
	if c.failures > 0 || !cutShort && errors.Is(err, ErrUnavailable) {
		l.outage.noteLocked(&c.failing, err, cutShort)
	}
	switch {
	case errors.Is(err, ErrLost) && c.wasHolding && c.failures == 0 && !c.overdue(time.Now()):
		// Neither an earlier attempt nor expiry explains it, so the store dropped the hold.
		c.forgetLocked(errDropped)
	case err == nil || errors.Is(err, ErrLost):
		c.forgetLocked(nil)
	case l.life.Err() != nil:
		c.forgetLocked(ErrClosed)
	case cutShort || failure.IsContextError(err) || errors.Is(err, ErrUnavailable):
		c.failures, c.err = c.failures+1, failure.AsOutage(err)
		l.scheduler.planLocked(c, time.Now().Add(failure.Backoff(c.failures-1, failure.OutagePause)))
	default:
		c.answerLocked(err)
		c.failures, c.refused = c.failures+1, true
		l.scheduler.planLocked(c, time.Now().Add(failure.Backoff(c.failures, failure.RefusalPause)))
	}
}

func (c *claim) answerLocked(err error) {
	if c.err = err; !c.refused {
		close(c.answered)
	}
}

func (c *claim) forgetLocked(err error) {
	c.answerLocked(err)
	delete(c.locker.claims, c)
	c.locker.signalCloseLocked()
}

// awaitRelease waits for the store to confirm or refuse the release.
func (c *claim) awaitRelease(ctx context.Context, timeout time.Duration) error {
	var ended error
	select {
	case <-c.answered: // an answer counts even if ctx has ended
	default:
		select {
		case <-c.answered:
		case <-ctx.Done():
			// The cause is left out, because an outer lease's ErrLost says nothing about this lease.
			ended = ctx.Err()
		case <-time.After(timeout):
			ended = errNoAnswer
		}
	}
	c.locker.mu.Lock()
	defer c.locker.mu.Unlock()
	return failure.Join(ended, c.err)
}
