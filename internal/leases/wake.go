package leases

import (
	"maps"
	"slices"
	"time"

	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/tasks"
)

// listen keeps the store's subscription up until the driver is closed.
// It calls answered whenever an attempt succeeds or fails.
func (d *Driver) listen(answered func()) {
	for failures := 0; ; failures++ {
		err := d.options.Listen(d.life, func(notice Notice) {
			for _, c := range d.deliver(notice) {
				c.wake()
			}
			answered()
		})
		answered()
		d.mu.Lock()
		if d.subscribed {
			d.subscribed, failures = false, 0
		}
		d.startPollingLocked()
		d.mu.Unlock()
		if !tasks.Sleep(d.life, failure.Backoff(failures, d.config.TTL)) {
			return
		}
		d.config.Logger.Debug("distlock: the subscription failed, so waiters poll until it is back", "error", err)
	}
}

// deliver returns the claims that a notice wakes.
func (d *Driver) deliver(notice Notice) []*claim {
	d.mu.Lock()
	defer d.mu.Unlock()
	if notice.ID == "" { // any claim may have missed its turn
		d.subscribed, d.subscribedAt = true, time.Now()
		return slices.Collect(maps.Values(d.claims))
	}
	c := d.claims[notice.ID]
	if c == nil {
		return nil
	}
	c.offer = notice // the notice of a Break withdraws an earlier offer
	return []*claim{c}
}
