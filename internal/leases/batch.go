package leases

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/tasks"
)

const (
	batchLimit = 128
	// longestBackoff bounds a waiter's pause after conflicts.
	longestBackoff = 128 * time.Millisecond
)

var errContended = fmt.Errorf("%w: the lock's record stayed locked, or kept changing", driver.ErrUnavailable)

// submit carries out steps in the next batch, and again until they are done or ctx ends. All are done when it returns.
func (d *Driver) submit(ctx context.Context, steps ...*step) {
	for {
		d.mu.Lock()
		steps = undoneLocked(steps)
		if len(steps) == 0 {
			d.mu.Unlock()
			return
		}
		batcher, pause := &d.batcher, steps[0].backoffLocked()
		if steps[0].claim.contended {
			batcher = &d.contended
		}
		d.mu.Unlock()

		if pause > 0 {
			select {
			case <-time.After(pause):
			case <-steps[0].claim.woken: // its turn has come, so the lock is idle
			case <-ctx.Done():
			}
		}
		if err := batcher.Do(ctx, steps); err != nil {
			d.abandon(steps, err)
		}
	}
}

// backoffLocked makes waiters give way to holders. A pause leaves the claim's copy of the
// record stale, so the attempt that follows is allowed one conflict, which brings a new copy.
func (s *step) backoffLocked() time.Duration {
	c := s.claim
	if s.conflicts == 0 || s.conflicts%2 == 1 || c.granted || c.seen.isTurnOf(c.id) {
		return 0
	}
	return failure.Backoff(s.conflicts/2-1, longestBackoff)
}

func (d *Driver) abandon(steps []*step, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, s := range steps {
		if s.conflicts > 0 {
			s.endLocked(driver.Status{}, failure.Join(errContended, err))
		}
		s.endLocked(driver.Status{}, err)
	}
}

func undoneLocked(steps []*step) []*step {
	return slices.DeleteFunc(slices.Clone(steps), func(s *step) bool { return s.done })
}

// run makes one attempt at each step.
func (d *Driver) run(ctx context.Context, steps []*step) {
	for chunk := range slices.Chunk(steps, batchLimit) {
		// A batch skips locked records, and could do so for ever. A lone edit waits for its turn.
		if locked := d.attempt(ctx, chunk); len(locked) > 1 {
			key := locked[rand.N(len(locked))].Key
			d.attempt(ctx, slices.DeleteFunc(slices.Clone(chunk), func(s *step) bool { return s.claim.key != key }))
		}
	}
}

// attempt sends one request. It returns the edits if every one found its record locked.
func (d *Driver) attempt(ctx context.Context, steps []*step) (locked []Edit) {
	updates := d.plan(steps)
	if len(updates) == 0 {
		return nil
	}
	edits := make([]Edit, len(updates))
	for i, u := range updates {
		edits[i] = u.Edit
	}
	sent := time.Now()
	reply, err := d.call(ctx, len(edits), func() (Reply, error) { return d.store.Edit(ctx, edits) })
	if err != nil {
		d.fail(updates, err)
		return nil
	}
	d.countEdits(len(edits))
	for i, u := range updates {
		for _, c := range d.finish(u, newSnapshot(u.Key, reply.Records[i], reply), sent) {
			c.wake()
		}
	}
	if reply.allLocked() {
		return edits
	}
	return nil
}

// plan returns one update for each record, in the order of their keys.
func (d *Driver) plan(steps []*step) (updates []*update) {
	deadline := d.clock.estimate().Add(d.config.TTL + d.options.Tick).UnixMicro()
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, s := range steps {
		if s.action == release && !s.claim.written && s.claim.tombstoneUntil == 0 {
			s.endLocked(driver.Status{}, nil)
		}
	}
	steps = undoneLocked(steps)
	slices.SortStableFunc(steps, func(a, b *step) int {
		return cmp.Or(cmp.Compare(a.claim.key, b.claim.key), cmp.Compare(a.action, b.action))
	})
	for len(steps) > 0 {
		count := 1
		for count < len(steps) && steps[count].claim.key == steps[0].claim.key {
			count++
		}
		updates, steps = append(updates, planLocked(steps[:count], deadline)), steps[count:]
	}
	return updates
}

// finish takes the answer to an update. It returns the Locker's other claims that need to hear of it.
func (d *Driver) finish(u *update, after *snapshot, sent time.Time) (woken []*claim) {
	d.mu.Lock()
	defer d.mu.Unlock()
	outcome := after.record.Outcome
	for _, p := range u.parts {
		p.answeredLocked(outcome == Applied)
		p.claim.contended = outcome != Applied
		if outcome != Locked {
			p.claim.seen = after
		}
		if outcome == Applied {
			d.finishLocked(p, after, sent)
		} else {
			p.conflicts++
		}
	}
	if outcome != Applied || d.subscribed {
		return nil
	}
	for _, e := range after.entries[:after.holders()] {
		if c := d.claims[e.ID]; c != nil && c.waits && c.seen != after {
			c.seen, woken = after, append(woken, c)
		}
	}
	for _, id := range u.Broken {
		if c := d.claims[id]; c != nil {
			woken = append(woken, c)
		}
	}
	return woken
}

func (d *Driver) fail(updates []*update, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, u := range updates {
		for _, p := range u.parts {
			if !errors.Is(err, driver.ErrUnavailable) {
				p.answeredLocked(false)
			}
			p.claim.written = true
			p.endLocked(driver.Status{}, err)
		}
	}
}

func (d *Driver) read(ctx context.Context, keys []string) ([]*snapshot, error) {
	reply, err := d.call(ctx, len(keys), func() (Reply, error) { return d.store.Read(ctx, keys) })
	snapshots := make([]*snapshot, len(reply.Records))
	for i, record := range reply.Records {
		snapshots[i] = newSnapshot(keys[i], record, reply)
	}
	return snapshots, err
}

// call makes one request, whose reply must have that many records.
func (d *Driver) call(ctx context.Context, records int, request func() (Reply, error)) (Reply, error) {
	sent := time.Now()
	reply, err := request()
	if err != nil && tasks.Ended(ctx) {
		return Reply{}, failure.AsOutage(err)
	} else if err == nil && reply.allLocked() {
		return reply, nil
	} else if err = cmp.Or(err, reply.Check(records)); err != nil {
		return Reply{}, err
	}
	d.clock.observe(sent, reply.Now)
	return reply, nil
}
