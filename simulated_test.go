package distlock_test

import (
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/turn"
)

const ttl = 30 * time.Second

// A simulation is a correct store behind a network whose faults a test chooses.
// It exists to test the core's timing under synctest.
type simulation struct {
	mu       sync.Mutex
	lines    map[string][]*simulatedClaim
	sequence int64
	calls    map[string]int
	fault    func(locker int, operation string) fault
	lockers  int
	room     int // the most claims that the store takes; 0 for no limit
	crowded  []*simulatedClaim
}

type fault struct {
	before, after time.Duration // delays of the request and of the reply
	err           error         // returned instead of the reply
	executed      bool          // whether the request takes effect despite err
}

var (
	outage    = fault{err: driver.ErrUnavailable}
	lostReply = fault{err: driver.ErrUnavailable, executed: true}
	stall     = fault{before: 1000 * time.Hour}
)

func newSimulation() *simulation {
	return &simulation{lines: map[string][]*simulatedClaim{}, calls: map[string]int{}}
}

func (s *simulation) open(t *testing.T) *distlock.Locker {
	t.Helper()
	s.lockers++
	locker, err := distlock.New(t.Context(), func(context.Context, driver.Config) (driver.Driver, error) {
		return simulatedDriver{s, s.lockers}, nil
	})
	must(t, err)
	t.Cleanup(func() { _ = locker.Close() })
	return locker
}

// inject applies f to those operations of the first Locker, or to all if none is named.
func (s *simulation) inject(f fault, operations ...string) {
	s.injectBy(func(locker int, operation string) fault {
		if locker == 1 && (len(operations) == 0 || slices.Contains(operations, operation)) {
			return f
		}
		return fault{}
	})
}

func (s *simulation) injectOnce(f fault, target string) {
	s.injectBy(func(_ int, operation string) fault {
		if operation != target {
			return fault{}
		}
		s.fault = nil
		return f
	})
}

func (s *simulation) injectBy(choose func(locker int, operation string) fault) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.fault = choose
}

func (s *simulation) heal() { s.injectBy(nil) }

func (s *simulation) count(operation string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.calls[operation]
}

// claims counts expired ones too, so that only a release makes one go.
func (s *simulation) claims() (total int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, line := range s.lines {
		total += len(line)
	}
	return total
}

// dropSilently takes a hold away without telling its holder.
func (s *simulation) dropSilently(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lines[name] = s.lines[name][1:]
}

func (s *simulation) call(ctx context.Context, locker int, operation string, execute func()) error {
	s.mu.Lock()
	s.calls[operation]++
	var f fault
	if s.fault != nil {
		f = s.fault(locker, operation)
	}
	s.mu.Unlock()
	if err := pause(ctx, f.before); err != nil {
		return err
	}
	if f.err == nil || f.executed {
		s.mu.Lock()
		execute()
		s.mu.Unlock()
	}
	if err := pause(ctx, f.after); err != nil {
		return err
	}
	return f.err
}

func pause(ctx context.Context, span time.Duration) error {
	if span == 0 {
		return nil
	}
	select {
	case <-time.After(span):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

type simulatedDriver struct {
	*simulation
	locker int
}

func (simulatedDriver) Info() driver.Info {
	return driver.Info{TTL: ttl, Guarantees: driver.Guarantees{Expiry: true, Fencing: true, Fair: true, Readers: true, Permits: true}}
}

func (simulatedDriver) Close(context.Context) error { return nil }

func (d simulatedDriver) NewClaim(request driver.Request) (driver.Claim, error) {
	return &simulatedClaim{store: d, Request: request}, nil
}

func (d simulatedDriver) Renew(ctx context.Context, claims []driver.Claim) []driver.Renewal {
	results := make([]driver.Renewal, len(claims))
	sent := time.Now()
	err := d.call(ctx, d.locker, "renew", func() {
		for i, claim := range claims {
			c := claim.(*simulatedClaim)
			if results[i].Err = driver.ErrLost; c.holds() {
				c.expires = time.Now().Add(ttl)
				results[i] = driver.Renewal{Expires: sent.Add(ttl)}
			}
		}
	})
	for i := 0; err != nil && i < len(results); i++ {
		results[i] = driver.Renewal{Err: err}
	}
	return results
}

type simulatedClaim struct {
	driver.Request
	store   simulatedDriver
	expires time.Time
	held    bool
}

// place expires what is overdue, and returns the claim's place in line or -1.
func (c *simulatedClaim) place() int {
	c.remove(func(other *simulatedClaim) bool { return !time.Now().Before(other.expires) })
	return slices.Index(c.store.lines[c.Name], c)
}

// blockers returns those who would keep the claim out, also if it joined the line now.
func (c *simulatedClaim) blockers() []*simulatedClaim {
	ahead := c.store.lines[c.Name]
	if i := slices.Index(ahead, c); i >= 0 {
		ahead = ahead[:i]
	}
	blockers, _ := turn.Blockers(c.Mode, ahead, func(other *simulatedClaim) driver.Mode { return other.Mode }) // the tests agree on permits
	return blockers
}

func (c *simulatedClaim) holds() bool { return c.place() >= 0 && len(c.blockers()) == 0 }

func (c *simulatedClaim) remove(matches func(*simulatedClaim) bool) {
	before := c.store.lines[c.Name]
	after := slices.DeleteFunc(slices.Clone(before), matches)
	c.store.lines[c.Name] = after
	for _, other := range after {
		if len(after) < len(before) && !other.held && len(other.blockers()) == 0 {
			other.Listener.Wake()
		}
	}
}

func (c *simulatedClaim) Try(ctx context.Context, wait bool) (status driver.Status, refusal error) {
	s, sent := c.store, time.Now()
	err := s.call(ctx, s.locker, "try", func() {
		if c.place() < 0 && (wait || len(c.blockers()) == 0) {
			used := 0
			for _, line := range s.lines {
				used += len(line)
			}
			if s.room > 0 && used >= s.room {
				s.crowded, refusal = append(s.crowded, c), driver.ErrCapacity
				return
			}
			s.lines[c.Name] = append(s.lines[c.Name], c)
		}
		c.expires = time.Now().Add(ttl)
		if !c.holds() {
			status.Recheck = time.Until(s.lines[c.Name][0].expires)
			return
		}
		s.sequence++
		c.held = true
		status = driver.Status{Held: true, Sequence: s.sequence, Expires: sent.Add(ttl)}
	})
	if err != nil {
		return driver.Status{}, err
	}
	return status, refusal
}

func (c *simulatedClaim) Release(ctx context.Context) (verdict error) {
	s := c.store
	if err := s.call(ctx, s.locker, "release", func() {
		if !c.holds() && c.held {
			verdict = driver.ErrLost
		}
		c.remove(func(other *simulatedClaim) bool { return other == c })
		for _, other := range s.crowded {
			other.Listener.Wake()
		}
		s.crowded = nil
	}); err != nil {
		return err
	}
	return verdict
}
