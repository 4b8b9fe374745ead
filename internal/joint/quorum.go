package joint

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/failure"
)

const (
	// splitAttempts is how often a TryLock asks while it gets only a minority. Contenders that split the servers would otherwise all fail.
	splitAttempts = 3
	// splitPause is how long a waiter keeps a minority, in which time a release may reach the other servers.
	splitPause = 20 * time.Millisecond
	// completeAfter is when a hold first tries for the servers that it lacks.
	completeAfter = 100 * time.Millisecond
)

func held(status driver.Status) bool { return status.Held }

// tryAtOnce queues on every server. The queues may differ in order, so a claim that
// gets only a minority soon leaves them all, and comes back after a random pause.
func (c *claim) tryAtOnce(ctx context.Context, wait bool) (driver.Status, error) {
	d, decisive := c.driver, held
	if wantsEveryServer(ctx) {
		decisive = nil
	}
	for attempt := 1; ; attempt++ {
		began := time.Now()
		statuses := ask(ctx, c.live, d, decisive, func(ctx context.Context, i int) (driver.Status, error) { return c.parts[i].try(ctx, wait) })
		var sequence int64
		var recheck time.Duration
		for _, a := range statuses {
			sequence, recheck = max(sequence, a.value.Sequence), least(recheck, a.value.Recheck)
		}
		err, holds := statuses.failure(d), statuses.count(held)
		pause := rand.N(splitPause) + rand.N(2*time.Since(began)+1) + time.Millisecond
		switch {
		case holds >= d.need:
			return c.grant(ctx, sequence, completeAfter)
		case holds == 0:
			c.splitUntil = time.Time{}
			return driver.Status{Recheck: recheck}, err
		case wait && err == nil && c.splitUntil.IsZero():
			c.splitUntil = time.Now().Add(splitPause + pause)
		}
		if left := time.Until(c.splitUntil); left > 0 && err == nil {
			return driver.Status{Recheck: left}, nil
		}
		c.splitUntil = time.Time{}
		if c.withdraw(ctx); wait || err != nil || attempt == splitAttempts {
			return driver.Status{Recheck: pause}, err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return driver.Status{}, nil
		}
	}
}

// releaseLater repeats a release until the part has expired anyway. The core does not, once a majority has
// answered, and parts that were left on different servers would together block the name.
func (p *part) releaseLater() {
	d := p.whole.driver
	if p.releasingLater.Swap(true) || p.member.unreleased.Load() >= backlogLimit {
		return
	}
	p.member.unreleased.Add(1)
	d.tasks.Go(func() {
		defer p.member.unreleased.Add(-1)
		ctx, cancel := context.WithTimeout(d.life, d.config.TTL)
		defer cancel()
		for failures := 0; ; failures++ {
			select {
			case <-time.After(failure.Backoff(failures, failure.OutagePause)):
			case <-ctx.Done():
				return
			}
			attempt, done := context.WithTimeout(ctx, d.config.Timeout)
			_, err := p.release(attempt)
			done()
			if err == nil {
				return
			}
		}
	})
}

// complete takes, in the background, the servers that a hold lacks. The lease then outlives the loss of one server after another.
func (c *claim) complete() {
	d := c.driver
	if !slices.ContainsFunc(c.parts, func(p *part) bool { return p.confirmed.Load() == nil }) || c.completing.Swap(true) {
		return
	}
	d.tasks.Go(func() {
		defer c.completing.Store(false)
		ask(c.live, c.live, d, nil, func(ctx context.Context, i int) (time.Time, error) {
			p := c.parts[i]
			if p.confirmed.Load() != nil {
				return time.Time{}, nil
			}
			if _, err := p.try(ctx, true); err != nil {
				return time.Time{}, err
			}
			return p.confirm(ctx, c.sequence.Load())
		})
	})
}
