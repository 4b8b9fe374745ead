package redislock

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/tasks"
	"github.com/distlock/distlock/internal/turn"
)

// A claim is one attempt to hold one name. Its value is what the scripts store for it.
type claim struct {
	store *store
	keys
	id, value string
	mode      driver.Mode
	listener  driver.Listener

	held    bool
	lastTry time.Time
	tries   int
	// queued is the answer to the latest try, with the time from which a hold would count. An offer rests on it.
	queued driver.Status
	// resubscribed means that an offer may come from another server than the one that answered.
	resubscribed atomic.Bool
	// offer is the sequence with which a release has handed the lock to this claim, or 0.
	offer     atomic.Int64
	announced int64 // an offer whose wake-up has not come yet; the subscriber's mutex guards it
	// sent counts the tries that reached the server or still may, and unanswered counts
	// those among them that got no reply. They are atomic because a batch can outlive Try.
	sent, unanswered atomic.Int32
}

func (s *store) NewClaim(request driver.Request) (driver.Claim, error) {
	keys, err := s.layout.keys(request)
	if err != nil {
		return nil, err
	}
	value := request.ID + ":dl1" + turn.Tag(request.Mode) + ":" + s.subscriber.listener + ":" + s.metadata.For(request)
	return &claim{store: s, keys: keys, id: request.ID, value: value, mode: request.Mode, listener: request.Listener}, nil
}

func (c *claim) Try(ctx context.Context, wait bool) (driver.Status, error) {
	s := c.store
	if c.lastTry.IsZero() {
		s.subscriber.add(c)
	}
	if status, ok := c.takeOffer(); ok {
		return status, nil
	}
	c.lastTry = time.Now()
	c.tries++
	c.queued = driver.Status{}
	c.sent.Add(1)
	c.unanswered.Add(1)
	op, confirmation := &operation{claim: c, step: stepTry, durable: true}, s.confirm()
	if wait {
		op.step = stepWait
	}
	if err := s.run(ctx, op); err != nil {
		if errors.Is(err, tasks.ErrNotSent) {
			c.sent.Add(-1)
			c.unanswered.Add(-1)
		}
		return driver.Status{}, err
	}
	from, err := confirmation.validFrom(ctx, op.sent)
	if err != nil {
		return driver.Status{}, err
	}
	c.queued = driver.Status{Expires: from.Add(s.config.TTL), Evidence: op.evidence}
	if op.result <= 0 {
		return driver.Status{Recheck: time.Duration(-op.result) * time.Millisecond}, nil
	}
	status := c.grant(op.result)
	if !s.layout.clustered && !c.mode.Shared {
		status.Evidence.Position = op.result
	}
	return status, nil
}

func (c *claim) grant(sequence int64) driver.Status {
	status := c.queued
	c.held, status.Held, status.Sequence = true, true, sequence
	return status
}

// takeOffer accepts a hold that came with a wake-up. Such a hold lasts as long as the claim's place
// would have. After a second try it is not known which place that was, so the server is asked.
// It is also asked if replicas must acknowledge the hold.
func (c *claim) takeOffer() (driver.Status, bool) {
	s, sequence := c.store, c.offer.Swap(0)
	fresh := c.tries == 1 && !c.resubscribed.Load() && time.Until(c.queued.Expires) >= s.config.TTL*2/3
	if sequence == 0 || !fresh || c.held || s.replicas > 0 {
		return driver.Status{}, false
	}
	return c.grant(sequence), true
}

// recordOutcome updates the counters after a try has ended with err.
func (c *claim) recordOutcome(err error) {
	if !inDoubt(err) {
		c.unanswered.Add(-1)
		if err != nil && !isReply(err) {
			c.sent.Add(-1)
		}
	}
}

func (c *claim) Release(ctx context.Context) error {
	c.store.subscriber.remove(c.id)
	if c.sent.Load() == 0 {
		return nil
	}
	op := &operation{claim: c, step: stepRelease}
	err := c.store.run(ctx, op)
	switch {
	case err != nil && !c.held && time.Since(c.lastTry) > c.store.tombstoneTTL():
		return nil // what the claim stored has expired, and claims must not pile up in a long outage
	case err == nil && c.held && op.result == 0:
		return driver.ErrLost
	}
	return err
}

// tombstoneTTL is how long a released claim's tombstone blocks a try that is still in flight.
// A try that arrives even later leaves a hold or a queue entry, which expires after one TTL.
func (s *store) tombstoneTTL() time.Duration { return max(2*s.config.TTL, 2*time.Minute) }
