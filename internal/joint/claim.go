package joint

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/tasks"
)

// A claim has one part for each member, in the members' order.
type claim struct {
	driver  *Driver
	request driver.Request
	parts   []*part

	// live ends at Release, and cancels the tries that are still running.
	live context.Context
	end  context.CancelFunc

	granted  atomic.Bool
	sequence atomic.Int64

	// For a move: the order in which the parts are being taken, the answer of the first,
	// and whether both must be withdrawn before the next try.
	reversed bool
	first    driver.Status
	restart  atomic.Bool

	// For a quorum.
	splitUntil  time.Time     // until when the claim may keep a minority of the servers
	forbearance time.Duration // bounds the pauses of a claim that has a minority, and doubles each time it gives one up
	woken       chan struct{} // a server has had news since the Try began
	waiting     atomic.Bool   // a Try has ended without a majority, and no other has begun
	completing  atomic.Bool   // the claim is taking more servers after its grant
}

// NewClaim implements [driver.Driver].
func (d *Driver) NewClaim(request driver.Request) (driver.Claim, error) {
	request.Label = cmp.Or(request.Label, d.config.Owner.Label) // inspection matches the parts by their owner
	c := &claim{driver: d, request: request, woken: make(chan struct{}, 1), forbearance: firstSplitPause}
	c.live, c.end = context.WithCancel(d.life)
	for _, member := range d.members {
		c.parts = append(c.parts, &part{whole: c, member: member, turn: tasks.NewMutex()})
	}
	return c, nil
}

func (c *claim) Try(ctx context.Context, wait bool) (driver.Status, error) {
	return c.driver.policy.try(ctx, c, wait)
}

// grant settles the sequence of a claim that holds on enough stores, and returns the answer to its Try.
func (c *claim) grant(ctx context.Context, sequence int64, recheck time.Duration) (driver.Status, error) {
	d := c.driver
	if c.request.Shared {
		sequence = 0
	} else if err := d.checkRange(sequence); err != nil {
		return driver.Status{}, err
	}
	expiries := ask(ctx, d, usual(c.live), always, func(ctx context.Context, i int) (time.Time, error) {
		return c.parts[i].confirm(ctx, sequence)
	})
	if err := expiries.failure(d); err != nil {
		return driver.Status{}, err
	}
	c.sequence.Store(sequence)
	c.granted.Store(true)
	return driver.Status{Held: true, Sequence: sequence, Expires: earliest(expiries), Recheck: recheck}, nil
}

// earliest returns the first of the times that were answered. A store whose holds do not expire answers with the zero time.
func earliest(expiries answers[time.Time]) (first time.Time) {
	for _, a := range expiries {
		if a.err == nil && !a.value.IsZero() && (first.IsZero() || a.value.Before(first)) {
			first = a.value
		}
	}
	return first
}

// withdraw releases every part. It returns, for each, whether it held until then.
func (c *claim) withdraw(ctx context.Context) answers[bool] {
	d := c.driver
	for _, p := range c.parts {
		p.withdrawn.Store(true)
	}
	// The other servers matter only if they could show that a hold has lasted.
	settled := func(all answers[bool]) bool { return !c.granted.Load() || all.count(isTrue) >= d.need }
	return ask(ctx, d, usual(d.life), settled, func(ctx context.Context, i int) (bool, error) {
		lasted, err := c.parts[i].release(ctx)
		if err != nil && d.spare > 0 && c.live.Err() != nil {
			c.parts[i].releaseLater()
		}
		return lasted, err
	})
}

// Release succeeds on a quorum once a majority has answered. The other servers are released in the background.
func (c *claim) Release(ctx context.Context) error {
	c.end()
	released := c.withdraw(ctx)
	if err := released.failure(c.driver); err != nil {
		return err
	}
	if gone := released.count(always) - released.count(isTrue); c.granted.Load() && gone > c.driver.spare {
		return driver.ErrLost
	}
	return nil
}
