package sqlstore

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
	"github.com/distlock/distlock/internal/leases"
	"github.com/distlock/distlock/internal/tasks"
)

const (
	// LongestPoll bounds the pause between two looks at a lock that cannot be awaited.
	LongestPoll = 200 * time.Millisecond
	// quickPolls are enough for a companion lock that another Locker is just releasing.
	quickPolls = 3
)

// A claim holds once it is its entry's turn and it has its companion lock.
//
// While another client has that lock, the entry says that it is blocked. A transaction that has
// the lock goes ahead if every entry at the front says so. So a claim must not hold until it has
// had its companion at a moment when its entry was there, and did not say so.
type claim struct {
	driver  *Driver
	request driver.Request
	lock    Lock // its Key is empty if the claim has no companion

	entry    leases.Claim
	requeues bool // the entry is to be withdrawn, and a new one to queue when there is room
	tried    bool
	blocked  bool
	polls    int // since the claim was first blocked
	failures int // attempts on the companion that have failed in a row

	ticket    tasks.Ticket
	take      *request // nil unless the claim may have its companion
	dedicated bool     // the session of take is borrowed
	early     bool     // take was sent together with the entry
	release   *request

	held         atomic.Pointer[hold] // for Renew, which may overlap Release
	stopWatching func() bool
}

type hold struct {
	entry   driver.Claim
	session *session // nil if there is no companion
}

// NewClaim implements [driver.Driver].
func (d *Driver) NewClaim(request driver.Request) (_ driver.Claim, err error) {
	c := &claim{driver: d, request: request, lock: Lock{Mode: request.Mode}}
	if !d.settings.Leases {
		if c.lock.Key, err = d.Server.Key(request); err != nil {
			return nil, err
		}
	}
	return c, c.newEntry()
}

func (c *claim) newEntry() error {
	entry, err := c.driver.Records.NewClaim(c.request)
	c.entry, _ = entry.(leases.Claim)
	c.request.ID, c.requeues, c.blocked = format.NewClaimID(), false, false
	return err
}

func (c *claim) Try(ctx context.Context, wait bool) (status driver.Status, err error) {
	if c.requeues {
		if err := c.withdraw(ctx); err != nil && !errors.Is(err, driver.ErrLost) {
			return status, err
		} else if err := c.reserve(wait); err != nil {
			return status, err
		} else if err := c.newEntry(); err != nil {
			return status, err
		}
	}
	if status, err = c.try(ctx, wait); status.Held {
		return status, nil
	}
	c.drop()
	// A claim that cannot take its companion must not keep the queue waiting.
	c.requeues = errors.Is(err, driver.ErrCapacity) || c.failures > 1
	if c.requeues {
		c.failures = 0
		_ = c.withdraw(ctx) // the next call finishes it
		return driver.Status{Recheck: LongestPoll}, err
	}
	c.driver.holders.Leave(&c.ticket)
	return status, err
}

func (c *claim) try(ctx context.Context, wait bool) (driver.Status, error) {
	d, began := c.driver, time.Now()
	// A waiter that expects no queue, or has seen that its turn has come, asks for both at once.
	// TryLock does not: two of them could each win one, and both give up.
	if wait && c.lock.Key != "" && c.expectsTurn() {
		if s := d.sessions.open(); s != nil && c.reserve(false) == nil {
			c.take, c.early = s.stage(&request{Attempt: Attempt{Lock: c.lock}}), true
		}
	}
	c.tried = true
	for unblocked, redrawn := false, false; ; {
		status, contested, err := c.entry.TryTurn(ctx, wait, c.blocked)
		if err != nil || !status.Held {
			c.blocked, c.polls = c.blocked && err != nil, 0
			return status, err
		}
		free := !contested
		if c.lock.Key != "" {
			// Contested means here that the multiplexed connection may have ended before the entry was written.
			free, err = c.takeCompanion(ctx, wait, unblocked || contested)
			if !free && !wait && err == nil { // another Locker may have been in the middle of letting go
				free, err = c.takeCompanion(ctx, wait, false)
			}
			if err != nil {
				c.failures++
				return driver.Status{}, err
			}
			c.failures = 0
		}
		switch {
		case !free && (c.blocked || !wait):
			c.polls++
			return driver.Status{Recheck: max(failure.Backoff(c.polls, LongestPoll)-time.Since(began), time.Millisecond)}, nil
		case !free || c.blocked:
			c.blocked, unblocked = !free, free
		case c.take != nil && !c.lock.Shared && status.Sequence < c.take.answer.Latest && !redrawn:
			redrawn = true // the companion's last holder may have that number
		default:
			return c.grant(status), nil
		}
	}
}

func (c *claim) expectsTurn() bool {
	if !c.tried {
		return !c.driver.store.crowded(c.entry.Key()).Load()
	}
	return !c.blocked && c.entry.HasTurn()
}

// takeCompanion reports whether the claim has its companion. verify asks for proof that one which it took earlier still stands.
func (c *claim) takeCompanion(ctx context.Context, wait, verify bool) (bool, error) {
	d := c.driver
	if take := c.take; take != nil && take.await(ctx) == nil && take.taken {
		if verify || c.early && take.session != d.sessions.open() {
			return true, take.session.submit(&request{}).await(ctx)
		}
		return true, nil
	}
	c.drop()
	if err := cmp.Or(ctx.Err(), c.reserve(wait)); err != nil {
		return false, err
	}
	// The servers serve blocked clients first, so a claim that only polled could starve.
	blocks := wait && c.polls >= quickPolls && d.sessions.blocking.CompareAndSwap(false, true)
	if blocks {
		defer d.sessions.blocking.Store(false)
	}
	s, dedicated := d.sessions.get(blocks)
	attempt := Attempt{Lock: c.lock}
	if blocks && dedicated {
		attempt.Wait = min(d.config.Timeout/3, d.config.TTL/6)
	}
	c.take, c.dedicated = s.submit(&request{Attempt: attempt}), dedicated
	if err := c.take.await(ctx); err != nil || !c.take.taken {
		c.drop()
		return false, err
	}
	return true, nil
}

func (c *claim) reserve(wait bool) error {
	d := c.driver
	switch {
	case d.holders.Enter(&c.ticket, 1, wait, c.request.Listener):
		return nil
	case d.settings.Rows:
		return fmt.Errorf("%w: all %d connections are in use; raise max_conns", driver.ErrCapacity, d.holders.Limit)
	}
	return fmt.Errorf("%w: %d advisory locks are held; raise max_locks", driver.ErrCapacity, d.holders.Limit)
}

func (c *claim) grant(status driver.Status) driver.Status {
	held := &hold{entry: c.entry}
	if c.take != nil {
		held.session, status.Expires = c.take.session, c.take.limit(status.Expires)
		c.stopWatching = context.AfterFunc(held.session.life, c.request.Listener.Lost)
	}
	c.held.Store(held)
	return status
}

// drop undoes the claim's attempt on its companion. The session keeps the order, so nobody has to wait for that.
func (c *claim) drop() {
	if c.take != nil {
		defer c.take.session.flush()
		c.stageDrop()
	}
}

func (c *claim) stageDrop() {
	c.release = c.take.session.stage(&request{Attempt: Attempt{Lock: c.lock}, undoes: c.take})
	if c.dedicated {
		c.take.session.flush()
		c.driver.sessions.put(c.take.session)
	}
	c.take, c.dedicated, c.early = nil, false, false
}

func (c *claim) withdraw(ctx context.Context) error {
	if c.entry == nil {
		return nil
	}
	err := c.entry.Release(ctx)
	if err == nil || errors.Is(err, driver.ErrLost) {
		c.entry = nil
	}
	return err
}

// Release lets go of the companion and the entry at the same time.
func (c *claim) Release(ctx context.Context) error {
	if c.stopWatching != nil {
		c.stopWatching()
	}
	if c.take != nil {
		defer c.take.session.flush()
		c.stageDrop()
	}
	c.driver.holders.Leave(&c.ticket)
	err := c.withdraw(ctx)
	switch held := c.held.Load(); {
	case held == nil && errors.Is(err, driver.ErrLost):
		return nil
	case held == nil || held.session == nil || c.entry != nil || c.release.await(ctx) == nil:
		return err
	case held.session.err() != nil:
		return driver.ErrLost
	}
	return ctx.Err()
}
