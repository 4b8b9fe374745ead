// Package memlock keeps locks in the memory of one process, for tests.
//
// Lockers opened with the same mem://NAME share their locks. Each mem:// without a name is a
// separate store. Locks expire only after [Cut], so a program can pause in a debugger. [Lose] simulates the
// loss of a lock, [Fail] an outage, and [Cut] a crash. The package works under testing/synctest.
package memlock

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/lockurl"
)

func init() { distlock.Register("mem", open) }

// Lose takes the lock from all who hold name in locker's store, as a failover
// might. Their contexts have ended with [distlock.ErrLost] when Lose returns. It
// reports whether there was a holder, and panics if locker is not from this package.
func Lose(locker *distlock.Locker, name string) bool {
	return lose(key{namespace: storeOf(locker).namespace, name: name}, func(*claim) bool { return true })
}

// Fail makes all of locker's requests fail with err, until Fail(locker, nil). Other Lockers
// of the store are not affected. With [distlock.ErrUnavailable] it stages an outage, which
// Lock waits through. Leases that are held last, so call [Lose] too for an outage that ends them.
// Fail panics if locker is not from this package.
func Fail(locker *distlock.Locker, err error) {
	s := storeOf(locker)
	memory.Lock()
	defer memory.Unlock()
	if s.cut {
		return
	}
	s.fault = err
	for _, c := range s.claimsLocked() {
		if !c.Held {
			c.listener.Wake()
		}
	}
}

// Cut makes locker behave like a killed process. Its leases have ended with [distlock.ErrLost] when Cut
// returns, and all its requests fail with [distlock.ErrUnavailable] from then on. Its locks and its
// places in queues stay for its TTL, whatever it calls. Cut panics if locker is not from this package.
func Cut(locker *distlock.Locker) {
	s := storeOf(locker)
	memory.Lock()
	defer memory.Unlock()
	s.cut, s.fault = true, fmt.Errorf("%w: memlock.Cut has cut this Locker off", driver.ErrUnavailable)
	for _, c := range s.claimsLocked() {
		c.listener.Lost()
		c.listener.Wake()
	}
	time.AfterFunc(s.ttl, func() {
		memory.Lock()
		defer memory.Unlock()
		for _, c := range s.claimsLocked() {
			c.dequeueLocked()
		}
	})
}

func (s *store) claimsLocked() (own []*claim) {
	for _, queue := range memory.queues {
		for _, c := range queue {
			if c.store == s {
				own = append(own, c)
			}
		}
	}
	return own
}

func storeOf(locker *distlock.Locker) *store {
	if locker.Driver() == nil {
		_ = locker.Ping(context.Background()) // it connects a lazy Locker
	}
	s, ok := locker.Driver().(*store)
	if !ok {
		panic("memlock: the Locker was not opened with mem://")
	}
	return s
}

func lose(k key, matches func(*claim) bool) (found bool) {
	memory.Lock()
	defer memory.Unlock()
	for _, c := range slices.Clone(memory.queues[k]) {
		if c.Held && matches(c) {
			found = true
			c.listener.Lost()
			c.dequeueLocked()
		}
	}
	return found
}

// memory holds the state of all stores in the process. Its mutex guards its fields and every claim.
var memory = struct {
	sync.Mutex
	queues   map[key][]*claim
	results  map[key]storedResult
	sequence int64
	floors   map[namespace]int64 // the counters of the stores whose tokens were raised
}{queues: map[key][]*claim{}, results: map[key]storedResult{}, floors: map[namespace]int64{}}

// Lockers with the same namespace share their locks and results.
type namespace struct{ store, prefix string }

type key struct {
	namespace namespace
	name      string
	once      bool
}

type store struct {
	namespace namespace
	owner     driver.Owner
	ttl       time.Duration

	// memory's mutex guards these.
	fault error // from Fail or Cut
	cut   bool
}

func open(target driver.URL, config driver.Config) (*driver.Connector, error) {
	name := strings.Trim(strings.Join(target.Hosts, ",")+target.Path, "/")
	if name == "" {
		name = rand.Text()
	}
	s := &store{namespace: namespace{strings.ToLower(name), config.Prefix}, owner: config.Owner, ttl: config.TTL}
	connect := func(context.Context) (driver.Driver, error) { return s, nil }
	return &driver.Connector{Guarantees: s.Info().Guarantees, Connect: connect}, lockurl.RefuseRest(target.Params)
}

func (s *store) Info() driver.Info {
	return driver.Info{Results: s, Inspector: s, Tokens: s, Guarantees: driver.Guarantees{
		Fencing: true, Fair: true, Quiet: true, Readers: true, Permits: true, Inspection: true, ResultBytes: format.LargeResult,
	}}
}

// Raise gives the store a counter of its own, so that other tests' tokens stay as they are.
func (s *store) Raise(_ context.Context, above int64) (int64, error) {
	memory.Lock()
	defer memory.Unlock()
	highest := max(memory.sequence, memory.floors[s.namespace])
	if above > highest && s.fault == nil {
		memory.floors[s.namespace] = above
	}
	return max(above, highest), s.fault
}

func (s *store) RaiseName(ctx context.Context, _ driver.Claim, above int64) error {
	_, err := s.Raise(ctx, above)
	return err
}

// Renew is never called, since Info has no TTL.
func (*store) Renew(_ context.Context, claims []driver.Claim) []driver.Renewal {
	return make([]driver.Renewal, len(claims))
}

func (*store) Close(context.Context) error { return nil }
