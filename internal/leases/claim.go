package leases

import (
	"context"
	"errors"
	"math"
	"time"

	"github.com/distlock/distlock/driver"
)

// sequenceDelay is how long an exclusive hold lasts before a renewal adds its sequence and the
// time of its grant to the record, for inspection. They are not known when the entry is written.
const sequenceDelay = 250 * time.Millisecond

// A Claim is what [Driver.NewClaim] returns. Its holder may need another lock as well.
type Claim interface {
	driver.Claim
	// TryTurn is Try, and also returns [Record.Contested]. It may be called again after it has reported
	// a hold. blocked marks the entry as one that waits for the other lock, and so is not a holder.
	TryTurn(ctx context.Context, wait, blocked bool) (status driver.Status, contested bool, err error)
	// HasTurn reports whether it was the entry's turn when the record was last seen.
	HasTurn() bool
	// Key returns the key of the record.
	Key() string
}

// A claim is one request for a lock, and one entry in its record.
type claim struct {
	driver   *Driver
	key      string
	id       string
	mode     driver.Mode
	metadata string
	listener driver.Listener
	woken    chan struct{} // has room for one wake-up, which ends a backoff

	// The driver's mutex guards the rest.

	seen      *snapshot // the newest that the claim knows of
	contended bool      // its latest edit was not applied
	written   bool      // the record may have the entry
	// tombstoneUntil is the JoinUntil of an unanswered Try, or 0. That Try may still add
	// the entry, so the claim's next edit raises the record's KeepUntil to stop it.
	tombstoneUntil int64

	// deadline is the entry's, as last confirmed. The store keeps the entry until expires at least.
	deadline int64
	expires  time.Time
	asked    time.Time // when the request that confirmed it was sent
	evidence driver.Evidence
	planned  int64 // the latest deadline that was sent, so that a late edit never replaces a newer one

	blocked    bool
	wasBlocked bool // the record may say that it is blocked

	waits bool
	pace  pace
	offer Notice

	granted   bool
	grantedAt time.Time
	sequence  int64
	// handedUntil is 0 unless the hold came with a notice. It is then the store's time at which a renewal first
	// found it at the front. Replies can overtake each other, so one from before that time may still arrive.
	handedUntil int64
}

func (c *claim) Key() string { return c.key }

func (c *claim) HasTurn() bool {
	c.driver.mu.Lock()
	defer c.driver.mu.Unlock()
	return c.seen.isTurnOf(c.id)
}

func (c *claim) wake() {
	select {
	case c.woken <- struct{}{}:
	default:
	}
	c.listener.Wake()
}

func (c *claim) Try(ctx context.Context, wait bool) (driver.Status, error) {
	status, _, err := c.TryTurn(ctx, wait, false)
	return status, err
}

func (c *claim) TryTurn(ctx context.Context, wait, blocked bool) (_ driver.Status, contested bool, _ error) {
	d := c.driver
	d.mu.Lock()
	c.granted, c.handedUntil, c.blocked, c.wasBlocked = false, 0, blocked, c.wasBlocked || blocked
	status, answered := c.tryWithoutRequestLocked(wait)
	d.mu.Unlock()
	if answered {
		return status, false, nil
	}
	s := &step{claim: c, action: try, wait: wait}
	d.submit(ctx, s)

	d.mu.Lock()
	defer d.mu.Unlock()
	if s.err != nil {
		return driver.Status{}, false, s.err
	}
	c.waits = wait
	if s.status.Held {
		return c.holdLocked(s.status.Sequence), s.contested, nil
	} else if wait {
		d.startPollingLocked()
	}
	return s.status, false, nil
}

// tryWithoutRequestLocked accepts a hold that was handed over, or postpones a join.
//
// A handed hold lasts as long as the entry that the claim itself has written. The deadline
// shows that the notice is about that entry, and not about one that has expired since. A crash ends
// the subscription, so the evidence of an entry that was confirmed since is not from before a crash.
func (c *claim) tryWithoutRequestLocked(wait bool) (_ driver.Status, answered bool) {
	d, offer := c.driver, c.offer
	c.offer = Notice{}
	if offer.Sequence != 0 && offer.Deadline == c.deadline && c.tombstoneUntil == 0 && !c.wasBlocked &&
		!c.asked.Before(d.subscribedAt) && time.Until(c.expires) > d.config.TTL/2 {
		c.handedUntil = math.MaxInt64
		return c.holdLocked(offer.Sequence), true
	}
	if wait && c.seen.now == 0 && d.options.JoinDelay != nil {
		delay := d.options.JoinDelay(c.key, d.clock.estimate())
		return driver.Status{Recheck: delay}, delay > 0
	}
	return driver.Status{}, false
}

func (c *claim) holdLocked(sequence int64) driver.Status {
	c.waits, c.granted = false, true
	status := driver.Status{Held: true, Expires: c.expires, Evidence: c.evidence}
	if !c.mode.Shared {
		status.Sequence, status.Recheck = sequence, sequenceDelay
	}
	c.sequence, c.grantedAt = status.Sequence, time.Now()
	return status
}

func (c *claim) Release(ctx context.Context) error {
	d, s := c.driver, &step{claim: c, action: release}
	d.mu.Lock()
	c.waits = false
	d.mu.Unlock()
	d.submit(ctx, s)

	d.mu.Lock()
	defer d.mu.Unlock()
	if s.err == nil || errors.Is(s.err, driver.ErrLost) {
		delete(d.claims, c.id)
	}
	return s.err
}
