package grace

import (
	"context"
	"time"
)

// count adds to the numbers of busy claims and of holds, and has the markers watched while there are any.
func (g *Guard) count(busy, holds int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.holds == 0 && holds > 0 {
		g.heldSince = time.Now()
	}
	g.busy, g.holds = g.busy+busy, g.holds+holds
	if !g.watching && (holds > 0 || g.ttl > longTTL) {
		g.watching = true
		g.setTimerLocked(lookInterval)
	}
}

func (g *Guard) setTimerLocked(after time.Duration) {
	switch {
	case g.life.Err() != nil:
	case g.timer == nil:
		g.timer = time.AfterFunc(after, g.tick)
	default:
		g.timer.Reset(after)
	}
}

// restLocked stops the watch, and plans the withdrawal of a long TTL.
func (g *Guard) restLocked() {
	g.watching = false
	if g.ttl > longTTL {
		g.setTimerLocked(maxSlack)
	}
}

func (g *Guard) tick() {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch {
	case g.holds > 0 && time.Since(g.heldSince) < shortHold:
		g.setTimerLocked(shortHold)
	case g.holds > 0:
		g.lookInBackground(recordUse)
		g.setTimerLocked(lookInterval)
	case g.watching:
		g.restLocked()
	default:
		g.tasks.Go(func() {
			ctx, cancel := context.WithTimeout(g.life, g.config.Timeout)
			defer cancel()
			g.withdrawUse(ctx)
		})
	}
}

// lookInBackground looks at each marker that nobody is looking at.
func (g *Guard) lookInBackground(want intent) {
	g.tasks.Go(func() {
		ctx, cancel := context.WithTimeout(g.life, g.config.Timeout)
		defer cancel()
		_ = g.onEachShard(ctx, func(s *shard) error { // the next look or grant tries again
			if !s.turn.TryLock() {
				return nil
			}
			defer s.turn.Unlock()
			if s.lookInTurn(ctx, want) == nil || ctx.Err() != nil {
				return nil
			}
			return s.lookInTurn(ctx, want) // a restart leaves a stale connection
		})
	})
}

// withdrawUse takes this Locker's TTL out of the markers, unless a hold may rely on it.
func (g *Guard) withdrawUse(ctx context.Context) {
	_ = g.onEachShard(ctx, func(s *shard) error { // a use that stays ends by itself
		if err := s.turn.Lock(ctx); err != nil {
			return err
		}
		defer s.turn.Unlock()
		g.mu.Lock()
		uncovered, idle := *s.known.Load(), g.busy == 0
		uncovered.covered = (time.Time{})
		if idle {
			s.known.Store(&uncovered)
		}
		g.mu.Unlock()
		if !idle || !uncovered.exists() {
			return nil
		}
		return s.lookInTurn(ctx, withdrawUse)
	})
}
