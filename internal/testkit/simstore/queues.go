package simstore

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/turn"
)

// Queues is a store that keeps the queues itself and wakes waiters, as Redis does.
type Queues struct {
	// Room, unless it is 0, is the most claims that the store takes. Set it before use.
	Room int
	// Forgetful gives the store markers. Set it before use.
	Forgetful bool

	mu      sync.Mutex // guards the fields below, and those of every claim
	queues  map[key][]*claim
	crowded []*claim
	// Each name counts on its own, from the floor.
	sequences map[key]int64
	floor     int64
	results   map[string]driver.Result
	evidence  driver.Evidence
}

type key struct {
	name string
	once bool
}

// NewQueues returns an empty store whose sequences start after that number.
func NewQueues(floor int64) *Queues {
	return &Queues{queues: map[key][]*claim{}, sequences: map[key]int64{}, floor: floor, results: map[string]driver.Result{}, evidence: driver.Evidence{Epoch: "0"}}
}

// Connector opens the store through link.
func (s *Queues) Connector(link *Link) func(context.Context, driver.Config) (driver.Driver, error) {
	return func(_ context.Context, config driver.Config) (driver.Driver, error) {
		return &session{s, link, config}, nil
	}
}

// Claims counts the holders and waiters. One that has expired counts until a request meets it.
func (s *Queues) Claims() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.claimsLocked()
}

func (s *Queues) claimsLocked() (total int) {
	for _, queue := range s.queues {
		total += len(queue)
	}
	return total
}

// Drop takes the first hold of a name away, and tells nobody.
func (s *Queues) Drop(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.queues[key{name: name}] = s.queues[key{name: name}][1:]
}

// removeLocked removes gone and the claims that have expired, and wakes those whose turn comes by that.
func (s *Queues) removeLocked(k key, gone *claim) []*claim {
	before, now := len(s.queues[k]), time.Now()
	queue := slices.DeleteFunc(s.queues[k], func(c *claim) bool { return c == gone || !now.Before(c.expires) })
	s.queues[k] = queue
	if len(queue) == 0 {
		delete(s.queues, k)
	}
	for i := 0; i < len(queue) && len(queue) < before && turn.Follows(queue[0].Mode, queue[i].Mode, i); i++ {
		if !queue[i].Held {
			queue[i].link.notify(queue[i].listener.Wake)
		}
	}
	return queue
}

// A session is one Locker's driver.
type session struct {
	*Queues
	link   *Link
	config driver.Config
}

func (s *session) Info() driver.Info {
	var markers driver.Markers
	if s.Forgetful {
		markers = s
	}
	return driver.Info{TTL: s.config.TTL, Markers: markers, Results: s, Inspector: s, Tokens: s, Guarantees: driver.Guarantees{
		Expiry: true, Fencing: true, Fair: true, Quiet: true, Readers: true, Permits: true, Inspection: true, ResultBytes: 64,
	}}
}

func (*session) Close(context.Context) error { return nil }

func (s *session) NewClaim(request driver.Request) (driver.Claim, error) {
	shown := driver.Claimant{ID: request.ID, Mode: request.Mode, Owner: s.config.Owner, Since: time.Now()}
	shown.Owner.Label = cmp.Or(request.Label, shown.Owner.Label)
	return &claim{session: s, Claimant: shown, key: key{request.Name, request.Once}, listener: request.Listener}, nil
}

func (s *session) Renew(ctx context.Context, claims []driver.Claim) []driver.Renewal {
	f, expires := s.link.next("renew"), time.Now().Add(s.config.TTL)
	renewals, err := send(ctx, f, &s.mu, func() ([]driver.Renewal, error) {
		renewals := slices.Repeat([]driver.Renewal{{Err: driver.ErrLost}}, len(claims))
		for i := range claims {
			if c := claims[i].(*claim); c.holdsLocked() {
				c.expires, renewals[i] = time.Now().Add(s.config.TTL), driver.Renewal{Expires: expires}
			}
		}
		return renewals, nil
	})
	if err != nil {
		return slices.Repeat([]driver.Renewal{{Err: err}}, len(claims))
	}
	for i := 0; f.Meanwhile != nil && i < len(claims); i++ {
		f.Meanwhile(claims[i].(*claim).listener)
	}
	return renewals
}

type claim struct {
	*session
	driver.Claimant
	key      key
	listener driver.Listener
	expires  time.Time
	released bool // a tombstone, which a late Try meets
}

func (c *claim) holdsLocked() bool { return slices.Contains(c.removeLocked(c.key, nil), c) && c.Held }

func (c *claim) Try(ctx context.Context, wait bool) (driver.Status, error) {
	f, expires := c.link.next("try"), time.Now().Add(c.config.TTL)
	if f.Stale {
		expires = time.Now()
	}
	if f.Meanwhile != nil {
		defer f.Meanwhile(c.listener)
	}
	return send(ctx, f, &c.mu, func() (driver.Status, error) {
		ahead := c.removeLocked(c.key, nil)
		place := slices.Index(ahead, c)
		if place >= 0 {
			ahead = ahead[:place]
		}
		blockers := turn.Blockers(c.Mode, ahead, func(other *claim) driver.Mode { return other.Mode })
		switch {
		case place >= 0:
		case c.released || len(blockers) > 0 && !wait:
			return driver.Status{}, nil
		case c.Room > 0 && c.claimsLocked() >= c.Room:
			c.crowded = append(c.crowded, c)
			return driver.Status{}, driver.ErrCapacity
		default:
			c.queues[c.key], c.Held, c.HeldSince = append(ahead, c), false, time.Time{}
		}
		c.expires = time.Now().Add(c.config.TTL)
		if len(blockers) > 0 { // nobody announces an expiry
			first := slices.MinFunc(ahead, func(a, b *claim) int { return a.expires.Compare(b.expires) })
			return driver.Status{Recheck: time.Until(first.expires)}, nil
		}
		if !c.Held {
			c.sequences[c.key] = max(c.sequences[c.key], c.floor) + 1
			c.Held, c.HeldSince, c.Sequence = true, time.Now(), c.sequences[c.key]
			c.evidence.Position++
		}
		return driver.Status{Held: true, Sequence: c.Sequence, Expires: expires, Evidence: c.evidence}, nil
	})
}

func (c *claim) Release(ctx context.Context) error {
	lost, err := send(ctx, c.link.next("release"), &c.mu, func() (bool, error) {
		lost := c.Held && !c.holdsLocked()
		c.released = true
		c.removeLocked(c.key, c)
		for _, other := range c.crowded {
			other.link.notify(other.listener.Wake)
		}
		c.crowded = nil
		return lost, nil
	})
	if lost {
		return driver.ErrLost
	}
	return err
}
