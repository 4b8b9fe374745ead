package distlock

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/distlock/distlock/internal/failure"
)

// These add up to less than the 5 s that Close promises.
const (
	holderGrace  = 3500 * time.Millisecond
	releaseGrace = 800 * time.Millisecond
	driverGrace  = 400 * time.Millisecond
)

// Shutdown closes the Locker without interrupting its holders. It fails all waiters and
// later calls for a lock with [ErrClosed], also those of a holder, and ends the terms of Lead.
// Every other lease stays live and is renewed. Once all are unlocked and all functions
// have returned, Shutdown calls [Locker.Close] and returns its result.
//
// If ctx ends first, Shutdown ends the remaining leases' contexts and returns ctx's error.
// Close then runs in the background. Call it before the process exits, to wait for the releases.
func (l *Locker) Shutdown(ctx context.Context) error {
	l.stopCallers(endTermLocked)
	if l.waitUntil(ctx, func() bool { return l.running == 0 && !l.awaitsUnlockLocked() }) {
		return l.Close()
	}
	l.stopCallers(endLeaseLocked)
	go func() { _ = l.Close() }() // a later call of Close returns the same result
	return fmt.Errorf("distlock: shutdown: %w", failure.OfContext(ctx))
}

// Close fails all waiters and ends every lease's context with [ErrClosed]. It lets
// the holders stop, releases all locks, and is back within 5 s. A lease from Lock has
// until its Unlock, or a tenth of the TTL, but at most 3.5 s. Locks that the store
// cannot be told about expire there.
//
// If a Do function is still running after 3.5 s, Close returns an error. That
// function keeps its lock until it returns or the TTL runs out, and the
// Locker's connections stay open until then. Calling Close again is harmless.
func (l *Locker) Close() error { return l.closeOnce() }

func (l *Locker) close() error {
	began := time.Now()
	awaitLevel := l.startLastLevel()
	l.stopCallers(endLeaseLocked)
	l.waitUpTo(min(l.margin(), holderGrace), func() bool { return !l.awaitsUnlockLocked() })
	l.waitUpTo(holderGrace-time.Since(began), func() bool { return l.running == 0 })
	l.endServing()
	running := l.releaseIdle()
	// A store that is slow, or has many locks to release, may use the time that the holders did not need.
	l.waitUpTo(holderGrace-time.Since(began), func() bool { return !l.expectsAnswerLocked() })
	retrying := time.Now()
	if !l.waitUpTo(releaseGrace, func() bool { return len(l.claims) <= running }) {
		l.config.Logger.Warn("distlock: closed before the store confirmed every release; the rest will expire")
	} else {
		l.results.AwaitFirstSweep(releaseGrace - time.Since(retrying))
	}
	awaitLevel()
	if running == 0 {
		return l.closeDriver()
	}
	go func() {
		l.waitUpTo(l.config.TTL+releaseGrace, func() bool { return len(l.claims) == 0 })
		_ = l.closeDriver() // Close has returned, so there is nobody to tell
	}()
	return fmt.Errorf("distlock: close: %d function(s) still running under a lock after %v: "+
		"make them return when their context ends", running, holderGrace)
}

// endTermLocked tells a leader to stop. Its lease stays live meanwhile.
func endTermLocked(lease *Lease) {
	if lease.mutex.lead {
		lease.stopWork(ErrClosed)
	}
}

func endLeaseLocked(lease *Lease) { lease.moveToLocked(leaseClosing, nil) }

// stopCallers fails all waiters, and calls endLocked for each lease that holds.
func (l *Locker) stopCallers(endLocked func(*Lease)) {
	for _, interrupt := range l.beginClosing(endLocked) {
		interrupt() // it may call the user's context, so mu is not held
	}
}

// beginClosing returns the functions that cancel the polls in flight.
func (l *Locker) beginClosing(endLocked func(*Lease)) (interrupts []context.CancelFunc) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closing = true
	l.endAccepting()
	for _, q := range l.queues {
		for place := q.waiters.Back(); place != nil; {
			w := place.Value.(*waiter)
			place = place.Prev()
			if !w.polling {
				q.dequeueLocked(w, ErrClosed)
			} else if q.claim.interrupt != nil {
				interrupts = append(interrupts, q.claim.interrupt)
			}
		}
		q.advanceLocked()
	}
	for c := range l.claims {
		switch c.state {
		case claimHolding:
			endLocked(c.lease)
		case claimReleased:
			l.scheduler.hastenLocked(c, time.Now())
		}
	}
	return interrupts
}

// awaitsUnlockLocked reports whether a lease from Lock still has its hold.
func (l *Locker) awaitsUnlockLocked() bool {
	for c := range l.claims {
		if c.inUseLocked() && !c.lease.inDo {
			return true
		}
	}
	return false
}

// expectsAnswerLocked reports whether a release is in its first attempt, and no outage is known.
func (l *Locker) expectsAnswerLocked() bool {
	for c := range l.claims {
		if c.state == claimReleased && c.failures == 0 {
			return l.outage.began.IsZero()
		}
	}
	return false
}

// releaseIdle releases every hold that no function is running under.
func (l *Locker) releaseIdle() (running int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for c := range l.claims {
		if c.inUseLocked() && !c.lease.inDo {
			c.lease.moveToLocked(leaseClosed, nil)
			c.releaseLocked()
		}
	}
	return l.running
}

func (l *Locker) closeDriver() error {
	l.mu.Lock()
	l.endLife()
	for c := range l.claims {
		if c.inUseLocked() {
			c.lease.moveToLocked(leaseLost, errNotRenewed)
			c.releaseLocked()
		} else if c.heapIndex >= 0 {
			l.scheduler.removeLocked(c)
			c.forgetLocked(ErrClosed)
		}
	}
	stopTimer(l.scheduler.timer)
	l.mu.Unlock()

	ctx, cancel := context.WithTimeout(context.Background(), driverGrace)
	defer cancel()
	err := errors.Join(l.conn.Close(ctx), closeSides(l.sides))
	l.goroutines.Wait()
	l.results.Wait()
	if err != nil {
		return fmt.Errorf("distlock: close: %w", err)
	}
	return nil
}

func (l *Locker) waitUpTo(limit time.Duration, done func() bool) bool {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	return l.waitUntil(ctx, done)
}

// waitUntil reports whether done returned true before ctx ended. done runs under mu.
func (l *Locker) waitUntil(ctx context.Context, done func() bool) bool {
	for {
		l.mu.Lock()
		if l.closeSignal == nil {
			l.closeSignal = make(chan struct{})
		}
		ok, changed := done(), l.closeSignal
		l.mu.Unlock()
		if ok {
			return true
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return false
		}
	}
}

// signalCloseLocked wakes every call of waitUntil.
func (l *Locker) signalCloseLocked() {
	if l.closeSignal != nil {
		close(l.closeSignal)
		l.closeSignal = nil
	}
}
