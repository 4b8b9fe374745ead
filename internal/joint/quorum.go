package joint

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/tasks"
)

const (
	// splitAttempts is how often a TryLock asks while it gets only a minority. Contenders that split the servers would otherwise all fail.
	splitAttempts = 3
	// splitPause is how long a waiter keeps a minority, in which time a release may reach the other servers.
	// It starts at firstSplitPause, since two waiters that tie while a server is silent hold up each other.
	firstSplitPause, splitPause = 2 * time.Millisecond, 20 * time.Millisecond
	// completeAfter is when a hold first tries for the servers that it lacks.
	completeAfter = 100 * time.Millisecond
)

// quorum is the policy that needs a majority of its members.
type quorum []*Member

// NewQuorum returns a driver that holds on a majority of members, and closes them.
// Their claims must allow Try after a grant.
func NewQuorum(ctx context.Context, members []*Member, config driver.Config) (driver.Driver, error) {
	d, err := start(ctx, quorum(members), members, len(members)/2+1, config)
	if err != nil {
		return nil, err
	}
	d.info.Guarantees = KeptByQuorum(d.info.Guarantees)
	return d, nil
}

// KeptByQuorum returns what a quorum of such servers keeps.
// Their queues can differ in order, and three majorities can share two permits.
func KeptByQuorum(server driver.Guarantees) driver.Guarantees {
	server.Fair, server.Permits = false, false
	return server
}

func (quorum) refresh(context.Context) error { return nil }

func (q quorum) holds(_, holding, silent int) bool { return holding > 0 && holding+silent > len(q)/2 }

func (q quorum) close(ctx context.Context) error {
	return tasks.All(q, func(member *Member) error { return member.Conn.Close(ctx) })
}

func held(status driver.Status) bool { return status.Held }

// try queues on every server. The queues may differ in order, so a claim that
// gets only a minority soon leaves them all, and comes back after a random pause.
func (quorum) try(ctx context.Context, c *claim, wait bool) (driver.Status, error) {
	if !wait {
		c.forbearance = linger
	}
	for attempt := 1; ; attempt++ {
		began := time.Now()
		d, statuses := c.driver, c.tryAll(ctx, wait)
		var sequence int64
		var recheck time.Duration
		for _, a := range statuses {
			sequence, recheck = max(sequence, a.value.Sequence), least(recheck, a.value.Recheck)
		}
		err, holds := statuses.failure(d), statuses.count(held)
		pause := rand.N(min(c.forbearance, splitPause)) + rand.N(2*time.Since(began)+1) + time.Millisecond
		switch {
		case holds >= d.need:
			return c.grant(ctx, sequence, completeAfter)
		case holds == 0 && c.taken() == 0:
			c.splitUntil = time.Time{}
			return driver.Status{Recheck: recheck}, err
		case wait && err == nil && c.splitUntil.IsZero():
			c.splitUntil = time.Now().Add(min(c.forbearance, splitPause) + pause)
		}
		if left := time.Until(c.splitUntil); left > 0 && err == nil {
			return driver.Status{Recheck: left}, nil
		}
		c.splitUntil, c.forbearance = time.Time{}, min(2*c.forbearance, linger)
		c.withdraw(ctx)
		if wait || err != nil || attempt == splitAttempts {
			return driver.Status{Recheck: pause}, err
		}
		if !tasks.Sleep(ctx, pause) {
			return driver.Status{}, nil
		}
	}
}

// tryAll asks every server. A waiter does not let a slow one keep it from the next handover: it stops
// waiting for answers once it cannot win, or once a server wakes it. If a late answer is a hold, that wakes it too.
func (c *claim) tryAll(ctx context.Context, wait bool) answers[driver.Status] {
	d, patience := c.driver, usual(c.live)
	settled := func(all answers[driver.Status]) bool {
		holds := all.count(held)
		return holds >= d.need || wait && all.count(always)-holds > d.spare
	}
	if ctx.Value(thoroughKey{}) != nil {
		patience, settled = d.thorough(c.live), nil
	} else if wait {
		patience.woken = c.woken
		if c.taken() < d.need {
			patience.linger = c.forbearance
		}
	}
	c.waiting.Store(false)
	select {
	case <-c.woken:
	default:
	}
	statuses := ask(ctx, d, patience, settled, func(ctx context.Context, i int) (driver.Status, error) {
		return c.parts[i].try(ctx, wait)
	})
	c.waiting.Store(statuses.count(held) < d.need)
	return statuses
}

// taken counts the servers whose latest answer was a hold, whether or not a Try waited for it.
func (c *claim) taken() (count int) {
	for _, p := range c.parts {
		if p.holding.Load() && !p.withdrawn.Load() {
			count++
		}
	}
	return count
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
			if !tasks.Sleep(ctx, failure.Backoff(failures, failure.OutagePause)) {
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
		ask(c.live, d, usual(c.live), nil, func(ctx context.Context, i int) (time.Time, error) {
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
