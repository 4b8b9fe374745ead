package memlock

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/turn"
)

type claim struct {
	driver.Claimant
	store    *store
	key      key
	listener driver.Listener
	queued   bool
}

func (s *store) NewClaim(request driver.Request) (driver.Claim, error) {
	owner := s.owner
	owner.Label = cmp.Or(request.Label, owner.Label)
	return &claim{
		Claimant: driver.Claimant{ID: request.ID, Mode: request.Mode, Owner: owner, Since: time.Now()},
		store:    s, key: key{s.namespace, request.Name, request.Once}, listener: request.Listener,
	}, nil
}

func (c *claim) Try(_ context.Context, wait bool) (driver.Status, error) {
	memory.Lock()
	defer memory.Unlock()
	if c.store.fault != nil {
		return driver.Status{}, c.store.fault
	}
	queue := memory.queues[c.key]
	ahead := queue
	if c.queued {
		ahead = queue[:slices.Index(queue, c)]
	}
	blockers := turn.Blockers(c.Mode, ahead, func(other *claim) driver.Mode { return other.Mode })
	c.Held = len(blockers) == 0
	if !c.queued && (wait || c.Held) {
		memory.queues[c.key], c.queued = append(queue, c), true
	}
	if !c.Held {
		return driver.Status{}, nil
	}
	memory.sequence++
	c.Sequence, c.HeldSince = memory.sequence, time.Now()
	if floor := memory.floors[c.key.namespace]; floor >= c.Sequence {
		c.Sequence, memory.floors[c.key.namespace] = floor+1, floor+1
	}
	return driver.Status{Held: true, Sequence: c.Sequence}, nil
}

func (c *claim) Release(context.Context) error {
	memory.Lock()
	defer memory.Unlock()
	switch {
	case c.store.cut: // the claim stays until the TTL is over, and Close need not wait for that
	case c.store.fault != nil && (c.queued || c.Held):
		return c.store.fault
	case c.queued:
		c.dequeueLocked()
	case c.Held:
		return driver.ErrLost
	}
	return nil
}

// dequeueLocked removes c from its queue, and wakes the waiters that can now have the lock.
func (c *claim) dequeueLocked() {
	queue := slices.DeleteFunc(memory.queues[c.key], func(other *claim) bool { return other == c })
	c.queued = false
	if len(queue) == 0 {
		delete(memory.queues, c.key)
		return
	}
	memory.queues[c.key] = queue
	for i, mode := 0, queue[0].Mode; i < len(queue) && turn.Follows(mode, queue[i].Mode, i); i++ {
		if !queue[i].Held {
			queue[i].listener.Wake()
		}
	}
}
