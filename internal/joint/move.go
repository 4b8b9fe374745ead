package joint

import (
	"context"
	"errors"

	"github.com/distlock/distlock/driver"
)

// tryInOrder waits in the first store's queue, and keeps that hold while it waits in the second's.
// Every process takes the stores in the same order, so they cannot deadlock.
func (c *claim) tryInOrder(ctx context.Context, wait bool) (driver.Status, error) {
	if reversed := c.driver.reversed.Load(); reversed != c.reversed {
		c.reversed = reversed
		c.restart.Store(true)
	}
	first, second := c.parts[0], c.parts[1]
	if c.reversed {
		first, second = second, first
	}
	if c.first.Held && !c.restart.Load() {
		if err := first.renew(ctx); errors.Is(err, driver.ErrLost) {
			c.restart.Store(true)
		} else if err != nil {
			return c.giveWay(ctx, first.member.explain(err))
		}
	}
	if err := c.startAgain(ctx); err != nil {
		return driver.Status{}, err
	}
	if !c.first.Held {
		status, err := first.try(ctx, wait)
		if err != nil || !status.Held {
			return status, first.member.explain(err)
		}
		c.first = status
	}

	status, err := second.try(ctx, wait)
	if err = second.member.explain(err); errors.Is(err, driver.ErrCapacity) || err == nil && !status.Held {
		return status, err
	} else if err == nil {
		status, err = c.grant(ctx, max(c.first.Sequence, status.Sequence), least(c.first.Recheck, status.Recheck))
	}
	if err != nil {
		return c.giveWay(ctx, err)
	}
	return status, nil
}

// giveWay gives up the first hold after a failure. Otherwise an outage of the
// second store would also stop the processes that use only the first.
func (c *claim) giveWay(ctx context.Context, cause error) (driver.Status, error) {
	c.restart.Store(true)
	_ = c.startAgain(ctx) // the next Try finishes it
	return driver.Status{}, cause
}

// startAgain withdraws both parts if restart is set. A place in the second queue could otherwise be granted out of order.
func (c *claim) startAgain(ctx context.Context) error {
	if !c.restart.Swap(false) {
		return nil
	}
	c.first = driver.Status{}
	err := c.withdraw(ctx).failure(c.driver)
	if err != nil {
		c.restart.Store(true)
	}
	return err
}
