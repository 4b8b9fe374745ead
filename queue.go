package distlock

import (
	"container/list"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/distlock/distlock/internal/failure"
)

// A hold may be handed off from one local goroutine to the next without a round trip.
// It serves at most tokensPerHold leases, and none starts later than handoffWindow
// after the grant. Then it is released, so that other Lockers get their turn.
const (
	tokensPerHold = 64
	handoffWindow = 10 * time.Millisecond
)

// readerLanes is how many queues a Locker's readers of one name are spread over.
// Each queue has its own place in the store, so that many readers can get in together.
const readerLanes = 32

// errOthersFirst is the reason for waiting while a queue's shared claims are granted one
// after another. TryLock may still queue. A timeout reports ErrLocked, not ErrUnavailable.
var errOthersFirst = fmt.Errorf("%w: earlier callers were still being served", ErrLocked)

type queueKey struct {
	target
	lane int
}

// A queue holds one Locker's waiters for one name in one mode. The Locker's mutex guards it.
//
// However many goroutines wait, the store sees one claim. The waiter at the
// front polls it from its own goroutine. If that waiter leaves, the next one
// inherits the claim and its place in the store, unless it has another label. Nobody polls while a claim holds,
// or during the first attempt to release one. A shared claim leaves its queue
// when it is granted, and the next waiter starts a new claim.
//
// A shared waiter must not overtake exclusive waiters that the store does not see
// yet. So it waits behind them in their queue, and moves to a queue of its own mode
// when it reaches the front. The exclusive waiters behind it do not poll until it has.
type queue struct {
	locker *Locker
	queueKey
	waiters  list.List // of *waiter
	tries    int       // how many of the waiters are TryLock calls
	claim    *claim    // waiting, holding, or in the margin after a reported loss; nil if there is none
	blockers int       // claims in their first attempt to release, and shared waiters that have moved but not polled yet
	// reason is the latest reason for waiting: ErrLocked, ErrCapacity or an outage.
	// It is nil until the store has answered.
	reason error
	// pausedUntil delays the next claim after a shared grant that was slow.
	pausedUntil time.Time
}

// A waiter is one call of Lock or TryLock in a queue.
type waiter struct {
	lease   *Lease
	queue   *queue
	try     bool
	wake    chan struct{}
	place   *list.Element // nil once the wait is over
	polling bool          // a Try is in flight, so only this waiter may end its wait
	blocks  *queue        // the queue that it has moved from, until its first poll is answered
	err     error         // why the wait ended without the lease
}

// mustNotWaitLocked reports whether w must fail instead of waiting for that reason.
// A caller that waited for capacity while it held another lock could deadlock.
func (w *waiter) mustNotWaitLocked(reason error) bool {
	if errors.Is(reason, ErrCapacity) {
		return w.try || w.lease.nestedLocked()
	}
	return w.try && errors.Is(reason, ErrLocked) && !errors.Is(reason, errOthersFirst)
}

// firstQueueLocked returns the queue that a new waiter joins.
func firstQueueLocked(l *Locker, t target) *queue {
	if t.mode.Shared {
		if writers := l.queues[queueKey{target: target{name: t.name}}]; writers != nil && writers.waiters.Len() > 0 {
			return writers
		}
	}
	return queueLocked(l, t)
}

// queueLocked returns a queue of the target's own mode, and creates it if need be.
func queueLocked(l *Locker, t target) *queue {
	key := queueKey{target: t}
	if writers := l.queues[queueKey{target: target{name: t.name}}]; t.mode.Shared && writers != nil && writers.claim != nil {
		writers.claim.yieldLocked()
	}
	if t.mode.Shared && t.mode.Permits == 0 {
		key.lane = shortestLaneLocked(l, t)
	}
	q := l.queues[key]
	if q == nil {
		q = &queue{locker: l, queueKey: key}
		l.queues[key] = q
	}
	return q
}

func shortestLaneLocked(l *Locker, t target) (shortest int) {
	least := math.MaxInt
	for lane := range readerLanes {
		q := l.queues[queueKey{t, lane}]
		if q == nil {
			return lane
		} else if q.waiters.Len() < least {
			shortest, least = lane, q.waiters.Len()
		}
	}
	return shortest
}

func (q *queue) frontLocked() *waiter {
	if first := q.waiters.Front(); first != nil {
		return first.Value.(*waiter)
	}
	return nil
}

func (q *queue) heldLocked() bool { return q.claim != nil && q.claim.inUseLocked() }

func (q *queue) enqueueLocked(w *waiter) error {
	if w.mustNotWaitLocked(q.reason) {
		return q.reason
	}
	w.queue, w.place = q, q.waiters.PushBack(w)
	if w.try {
		q.tries++
	}
	return nil
}

// nextPollLocked returns the claim that w must poll now. Otherwise w must sleep until
// it is woken, or until the channel says that its next poll is due.
func (q *queue) nextPollLocked(w *waiter) (*claim, <-chan time.Time) {
	switch {
	case q.frontLocked() != w || q.heldLocked() || q.blockers > 0:
		return nil, nil
	case q.claim == nil && q.mode.Shared && q.tries == 0 && time.Now().Before(q.pausedUntil):
		return nil, time.After(time.Until(q.pausedUntil))
	case q.claim == nil:
		q.claim = newClaimLocked(q)
	case q.claim.label != w.lease.mutex.label: // the store would show the label of a waiter that has left
		q.claim.releaseLocked()
		return nil, nil
	case q.claim.due.After(time.Now()):
		return nil, time.After(time.Until(q.claim.due))
	}
	q.claim.woken, q.claim.dropped, w.polling = false, false, true
	return q.claim, nil
}

// applyLocked acts on the answer to w's poll.
func (q *queue) applyLocked(w *waiter, answer pollAnswer) {
	l, c, status, err, now := q.locker, q.claim, answer.status, answer.err, answer.at
	w.polling, c.interrupt = false, nil
	w.unblockLocked()
	c.due = now // unless the answer says otherwise
	slow := answer.took >= l.config.Timeout/2
	if !l.closing && (err == nil || !answer.callerGone || slow) {
		l.outage.noteLocked(&c.failing, err, answer.timedOut)
	}
	switch {
	case l.closing:
		q.dequeueLocked(w, ErrClosed)
	case err != nil && answer.callerGone:
		if slow {
			q.reason = errNoAnswer // whatever the store said before
		}
	case errors.Is(err, ErrCapacity):
		c.planPollLocked(now, status.Recheck, w.try)
		q.reportReasonLocked(err)
	case err != nil && (answer.timedOut || errors.Is(err, ErrUnavailable)):
		q.backOffLocked(now, failure.AsOutage(err))
	case err != nil:
		q.dequeueLocked(w, err)
	case !status.Held:
		c.failures = 0
		c.planPollLocked(now, status.Recheck, w.try)
		q.reportReasonLocked(ErrLocked)
	case c.dropped || l.ttl() > 0 && !now.Before(c.lessMargin(status.Expires)):
		// The hold is gone already, or is too old to rely on, so start again.
		c.releaseLocked()
		q.reportReasonLocked(errNoAnswer)
	default:
		c.holdLocked(now, status)
		l.scheduler.noteAnswerLocked(answer.took)
		q.pausedUntil = now.Add(pauseAfterGrant(answer.took, l.config.TTL))
		q.grantLocked(now)
	}
}

// pauseAfterGrant leaves a slow store room for renewals. Shared claims do not wait for a release,
// so a fleet's waiters would otherwise keep the store's own queue full until all of them hold.
func pauseAfterGrant(took, ttl time.Duration) time.Duration {
	return min(4*max(took-ttl/50, 0), time.Second)
}

// backOffLocked plans the next poll after an outage. A first failure is often a
// connection that went stale while idle, so even TryLock gets a second chance.
func (q *queue) backOffLocked(now time.Time, outage error) {
	c := q.claim
	c.failures++
	if c.failures == 1 {
		q.reason = outage
		return
	}
	c.due = now.Add(failure.Backoff(c.failures, failure.OutagePause))
	q.reportReasonLocked(outage)
}

// reportReasonLocked records the reason for waiting, and dequeues the waiters that cannot wait for it.
func (q *queue) reportReasonLocked(reason error) {
	q.reason = reason
	if q.tries == 0 && !errors.Is(reason, ErrCapacity) {
		return
	}
	for place := q.waiters.Back(); place != nil; { // backwards, because dequeuing the front moves other waiters
		w := place.Value.(*waiter)
		place = place.Prev()
		if w.try || w.mustNotWaitLocked(reason) {
			q.dequeueLocked(w, reason)
		}
	}
}

// grantLocked gives the queue's hold to the first waiter.
func (q *queue) grantLocked(now time.Time) {
	w := q.frontLocked()
	w.lease.beginLocked(q.claim, now)
	q.dequeueLocked(w, nil)
	if q.mode.Shared {
		q.claim, q.reason = nil, errOthersFirst
		q.advanceLocked()
	} else {
		q.reportReasonLocked(ErrLocked)
	}
}

// handOffLocked passes the hold to the next local waiter, and reports whether that was allowed.
func (q *queue) handOffLocked(now time.Time) bool {
	c := q.claim
	if q.mode.Shared || c.yielded || q.waiters.Len() == 0 || c.handoffs == tokensPerHold-1 ||
		now.Sub(c.grantedAt) >= handoffWindow || q.frontLocked().lease.mutex.label != c.label {
		return false
	}
	c.handoffs++
	q.grantLocked(now)
	return true
}

// dequeueLocked ends a wait. If err is nil, the waiter has its lease.
func (q *queue) dequeueLocked(w *waiter, err error) {
	q.removeLocked(w, err)
	for next := q.frontLocked(); next != nil && next.lease.mutex.mode != q.mode; next = q.frontLocked() {
		q.removeLocked(next, ErrClosed)
		if !q.locker.closing {
			next.err = queueLocked(q.locker, next.lease.mutex.target).enqueueLocked(next)
		}
		if next.place != nil && next.queue.frontLocked() == next {
			next.blocks = q
			q.blockers++
		}
	}
}

func (q *queue) removeLocked(w *waiter, err error) {
	q.waiters.Remove(w.place)
	w.place, w.err = nil, err
	if w.try {
		q.tries--
	}
	signal(w.wake)
	w.unblockLocked()
}

func (w *waiter) unblockLocked() {
	if q := w.blocks; q != nil {
		w.blocks = nil
		q.blockers--
		q.advanceLocked()
	}
}

// advanceLocked must follow every change to a queue. It wakes the waiter that should
// poll. If nobody waits, it releases the claim and then deletes the queue.
func (q *queue) advanceLocked() {
	switch w := q.frontLocked(); {
	case q.heldLocked():
	case w != nil:
		if q.blockers == 0 {
			signal(w.wake)
		}
	case q.claim != nil:
		q.claim.releaseLocked()
	default:
		q.reason = nil
		if q.blockers == 0 && q.locker.queues[q.queueKey] == q {
			delete(q.locker.queues, q.queueKey)
		}
	}
}
