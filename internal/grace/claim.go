package grace

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
)

// A claim withdraws a grant that came too early, and then starts afresh.
type claim struct {
	guard   *Guard
	request driver.Request
	stored  atomic.Pointer[driver.Claim]

	shard   *shard // nil until a grant has named it, if the store has several
	held    bool
	refused bool // stored has a grant that was not used
	gone    bool // stored was released after that
}

// NewClaim implements [driver.Driver].
func (g *Guard) NewClaim(request driver.Request) (driver.Claim, error) {
	stored, err := g.Driver.NewClaim(request)
	if err != nil {
		return nil, err
	}
	c := &claim{guard: g, request: request}
	c.stored.Store(&stored)
	if whole, known := g.shards.Load(""); known {
		c.shard = whole.(*shard)
	}
	return c, nil
}

func (c *claim) Try(ctx context.Context, wait bool) (driver.Status, error) {
	if c.request.Probe {
		return (*c.stored.Load()).Try(ctx, wait)
	}
	g := c.guard
	g.count(1, 0)
	defer g.count(-1, 0)
	if err := c.prepare(ctx); err != nil {
		return driver.Status{}, err
	}
	stored, sent, position := *c.stored.Load(), time.Now(), g.position.Load()
	if c.shard != nil && !c.shard.known.Load().current(g) {
		g.lookInBackground(recordUse) // beside the request, so that it adds no round trip
	}
	status, err := stored.Try(ctx, wait)
	if err != nil || !status.Held {
		return status, err
	}
	c.shard = g.shard(status.Evidence.Shard)
	floor, err := c.shard.admit(ctx, status.Evidence, sent, position)
	if err == nil && g.tokens != nil && !c.request.Shared && status.Sequence <= floor {
		status.Sequence = floor + 1
		err = g.tokens.RaiseName(ctx, stored, status.Sequence)
	}
	if err != nil {
		c.refused = true
		_ = c.withdraw(ctx) // the next Try or Release finishes it
		return driver.Status{}, err
	}
	raise(&g.sequence, status.Sequence)
	c.setHeld(true)
	return status, nil
}

// prepare returns nil once the store may be asked.
func (c *claim) prepare(ctx context.Context) error {
	if err := c.withdraw(ctx); err != nil {
		return err
	}
	if c.shard != nil {
		c.shard.known.Load().awaitObjections(ctx)
		if err := c.shard.known.Load().refusal(); err != nil {
			return err
		}
	}
	if c.gone {
		c.request.ID = format.NewClaimID()
		stored, err := c.guard.Driver.NewClaim(c.request)
		if err != nil {
			return err
		}
		c.stored.Store(&stored)
		c.gone = false
	}
	return nil
}

func (c *claim) withdraw(ctx context.Context) error {
	if !c.refused {
		return nil
	}
	if err := (*c.stored.Load()).Release(ctx); err != nil && !errors.Is(err, driver.ErrLost) {
		return err
	}
	c.refused, c.gone = false, true
	c.setHeld(false)
	return nil
}

func (c *claim) setHeld(held bool) {
	switch {
	case held && !c.held:
		c.guard.count(1, 1)
	case !held && c.held:
		c.guard.count(-1, -1)
	}
	c.held = held
}

func (c *claim) Release(ctx context.Context) error {
	if c.refused || c.gone {
		return c.withdraw(ctx)
	}
	err := (*c.stored.Load()).Release(ctx)
	if errors.Is(err, driver.ErrLost) && c.held {
		_ = c.shard.look(ctx, keepUse) // the process may end now, and other holders may be out of reach
	}
	if err == nil || errors.Is(err, driver.ErrLost) {
		c.setHeld(false)
	}
	return err
}
