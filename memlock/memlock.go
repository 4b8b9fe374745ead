// Package memlock keeps locks in the memory of one process, for tests.
//
// Lockers opened with one mem://NAME share their locks. Each mem:// without a
// name is a store of its own. Holds never expire, so a program may sit in a
// debugger; [Lose] takes one away on purpose.
package memlock

import (
	"context"
	"crypto/rand"
	"slices"
	"strings"
	"sync"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/lockurl"
	"github.com/distlock/distlock/internal/result"
)

func init() { distlock.Register("mem", open) }

// Lose takes the lock from all who hold name in locker's store, as a failover
// might. Their contexts have ended with [distlock.ErrLost] when Lose returns. It
// reports whether there was a holder, and panics if locker is not from this package.
func Lose(locker *distlock.Locker, name string) bool {
	s, ok := locker.Driver().(*store)
	if !ok {
		panic("memlock: Lose needs a Locker that was opened with mem://")
	}
	return lose(key{space: s.space, name: name}, func(*claim) bool { return true })
}

func lose(k key, matches func(*claim) bool) (found bool) {
	memory.Lock()
	defer memory.Unlock()
	for _, c := range slices.Clone(memory.lines[k]) {
		if c.Held && matches(c) {
			found = true
			c.listener.Lost()
			c.leave()
		}
	}
	return found
}

// memory has every store's lines and results.
var memory = struct {
	sync.Mutex
	lines    map[key][]*claim
	results  map[key]kept
	sequence int64
}{lines: map[key][]*claim{}, results: map[key]kept{}}

// A space is what Lockers share.
type space struct{ store, prefix string }

type key struct {
	space space
	name  string
	once  bool
}

type store struct {
	space space
	owner driver.Owner
}

func open(_ context.Context, target driver.URL, config driver.Config) (driver.Driver, error) {
	name := strings.Trim(strings.Join(target.Hosts, ",")+target.Path, "/")
	if name == "" {
		name = rand.Text()
	}
	return &store{space{strings.ToLower(name), config.Prefix}, config.Owner}, lockurl.RefuseRest(target.Params)
}

func (s *store) Info() driver.Info {
	return driver.Info{Results: s, Inspector: s, Guarantees: driver.Guarantees{
		Fencing: true, Fair: true, Quiet: true, Readers: true, Permits: true, Inspection: true, ResultBytes: result.Large,
	}}
}

// Renew is never called, since Info has no TTL.
func (*store) Renew(_ context.Context, claims []driver.Claim) []driver.Renewal {
	return make([]driver.Renewal, len(claims))
}

func (*store) Close(context.Context) error { return nil }
