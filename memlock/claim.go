package memlock

import (
	"context"
	"slices"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/turn"
)

type claim struct {
	driver.Claimant
	key      key
	listener driver.Listener
	queued   bool
}

func (s *store) NewClaim(request driver.Request) (driver.Claim, error) {
	return &claim{
		Claimant: driver.Claimant{ID: request.ID, Mode: request.Mode, Owner: s.owner, Since: time.Now()},
		key:      key{s.space, request.Name, request.Once}, listener: request.Listener,
	}, nil
}

func (c *claim) Try(_ context.Context, wait bool) (driver.Status, error) {
	memory.Lock()
	defer memory.Unlock()
	line := memory.lines[c.key]
	ahead := line
	if c.queued {
		ahead = line[:slices.Index(line, c)]
	}
	blockers, err := turn.Blockers(c.Mode, ahead, func(other *claim) driver.Mode { return other.Mode })
	c.Held = err == nil && len(blockers) == 0
	if err == nil && !c.queued && (wait || c.Held) {
		memory.lines[c.key], c.queued = append(line, c), true
	}
	if !c.Held {
		return driver.Status{}, err
	}
	memory.sequence++
	c.Sequence = memory.sequence
	return driver.Status{Held: true, Sequence: c.Sequence}, nil
}

func (c *claim) Release(context.Context) error {
	memory.Lock()
	defer memory.Unlock()
	switch {
	case c.queued:
		c.leave()
	case c.Held:
		return driver.ErrLost
	}
	return nil
}

// leave wakes those whose turn it is now.
func (c *claim) leave() {
	line := slices.DeleteFunc(memory.lines[c.key], func(other *claim) bool { return other == c })
	if c.queued = false; len(line) == 0 {
		delete(memory.lines, c.key)
		return
	}
	memory.lines[c.key] = line
	for i, mode := 0, line[0].Mode; i < len(line) && turn.Follows(mode, line[i].Mode, i); i++ {
		if !line[i].Held {
			line[i].listener.Wake()
		}
	}
}
