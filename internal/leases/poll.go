package leases

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/distlock/distlock/internal/tasks"
)

// While a queue stands still, its waiters poll every idlePoll, or
// every idlePollPerTurn for each turn ahead if that is longer.
const (
	idlePoll        = 50 * time.Millisecond
	idlePollPerTurn = 10 * time.Millisecond
	shortestPoll    = 500 * time.Microsecond
)

// A pace plans a waiter's polls from its place in the queue, and from how fast that has moved.
type pace struct {
	turns         int           // before the waiter's own
	perTurn       time.Duration // as of the latest move
	moved, polled time.Time
	pause         time.Duration
}

// observe plans the next poll for halfway to the waiter's likely turn.
func (p *pace) observe(turns int) {
	now := time.Now()
	if turns < p.turns {
		p.perTurn, p.moved = now.Sub(p.polled)/time.Duration(p.turns-turns), now
	} else if turns > p.turns {
		p.perTurn, p.moved = shortestPoll, now
	}
	p.turns, p.polled = turns, now
	ahead := max(turns, 1)
	likely := time.Duration(ahead) * min(max(p.perTurn, now.Sub(p.moved)), 2*idlePoll)
	// The lock is idle from a release until the next waiter polls, so that one hurries while the queue moves.
	if turns == 1 && now.Sub(p.moved) < 2*min(p.perTurn, idlePoll) {
		likely /= 4
	}
	p.pause = min(max(likely/2, shortestPoll), max(idlePoll, time.Duration(ahead)*idlePollPerTurn))
}

// startPollingLocked must be called whenever a claim starts to wait, or the subscription ends.
func (d *Driver) startPollingLocked() {
	if d.polling {
		select {
		case d.replan <- struct{}{}:
		default:
		}
	} else if !d.subscribed {
		d.polling = d.tasks.Go(d.poll)
	}
}

// poll reads the records of waiters, until there are none or the store wakes them.
func (d *Driver) poll() {
	for d.life.Err() == nil {
		due, pause, polling := d.dueWaiters()
		if !polling {
			return
		} else if pause > 0 {
			select {
			case <-time.After(pause):
			case <-d.replan:
			case <-d.life.Done():
			}
			continue
		}
		for keys := range slices.Chunk(slices.Sorted(maps.Keys(due)), batchLimit) {
			ctx, cancel := context.WithTimeout(d.life, d.config.Timeout)
			current, err := d.read(ctx, keys)
			cancel()
			if err != nil { // a waiter's heartbeat reports it
				tasks.Sleep(d.life, idlePoll)
			}
			for i, latest := range current {
				for _, c := range d.observe(due[keys[i]], latest) {
					c.wake()
				}
			}
		}
	}
}

// dueWaiters returns the pause until a waiter is due. If that is over, it returns
// the waiters by key that are at least halfway there, so that they share a request.
func (d *Driver) dueWaiters() (due map[string][]*claim, pause time.Duration, polling bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	var waiters []*claim
	now := time.Now()
	pause = d.config.TTL
	for _, c := range d.claims {
		if c.waits && !d.subscribed {
			waiters, pause = append(waiters, c), min(pause, c.pace.pause-now.Sub(c.pace.polled))
		}
	}
	d.polling = len(waiters) > 0
	if pause > 0 {
		return nil, min(pause, idlePoll), d.polling
	}
	due = map[string][]*claim{}
	for _, c := range waiters {
		if now.Sub(c.pace.polled) >= c.pace.pause/2 {
			due[c.key] = append(due[c.key], c)
		}
	}
	return due, 0, true
}

// observe returns the waiters whose turn has come, or whose place is gone.
func (d *Driver) observe(waiters []*claim, latest *snapshot) (woken []*claim) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, c := range waiters {
		if turns := latest.turnsBefore(latest.place(c.id)); turns > 0 {
			c.pace.observe(turns)
		} else if c.waits {
			c.seen, c.waits, woken = latest, false, append(woken, c)
		}
	}
	return woken
}
