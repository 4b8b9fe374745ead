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
)

func init() { distlock.Register("mem", open) }

// Lose takes the lock from whoever holds name in locker's store, as a failover
// might. The holder's context has ended with [distlock.ErrLost] when Lose
// returns. It reports whether there was a holder, and panics if locker is not
// from this package.
func Lose(locker *distlock.Locker, name string) bool {
	s, ok := locker.Driver().(store)
	if !ok {
		panic("memlock: Lose needs a Locker that was opened with mem://")
	}
	return lose(key{s, name})
}

func lose(k key) bool {
	memory.Lock()
	defer memory.Unlock()
	line := memory.lines[k]
	if len(line) == 0 || !line[0].held {
		return false
	}
	holder := line[0]
	holder.listener.Lost()
	holder.leave()
	return true
}

// memory has every store's lines. The first claim of a line holds, or is about to.
var memory = struct {
	sync.Mutex
	lines    map[key][]*claim
	sequence int64
}{lines: map[key][]*claim{}}

type store struct{ name, prefix string }

type key struct {
	store store
	name  string
}

func open(_ context.Context, target driver.URL, config driver.Config) (driver.Driver, error) {
	name := strings.Trim(strings.Join(target.Hosts, ",")+target.Path, "/")
	if name == "" {
		name = rand.Text()
	}
	return store{name: strings.ToLower(name), prefix: config.Prefix}, lockurl.RefuseRest(target.Params)
}

func (store) Info() driver.Info {
	return driver.Info{Guarantees: driver.Guarantees{Fencing: true, Fair: true, Quiet: true}}
}

func (s store) NewClaim(request driver.Request) (driver.Claim, error) {
	return &claim{key: key{s, request.Name}, listener: request.Listener}, nil
}

// Renew is never called, since Info has no TTL.
func (store) Renew(_ context.Context, claims []driver.Claim) []driver.Renewal {
	return make([]driver.Renewal, len(claims))
}

func (store) Close(context.Context) error { return nil }

type claim struct {
	key          key
	listener     driver.Listener
	queued, held bool
}

func (c *claim) Try(_ context.Context, wait bool) (driver.Status, error) {
	memory.Lock()
	defer memory.Unlock()
	line := memory.lines[c.key]
	if !c.queued && (wait || len(line) == 0) {
		line = append(line, c)
		memory.lines[c.key], c.queued = line, true
	}
	if line[0] != c {
		return driver.Status{}, nil
	}
	c.held = true
	memory.sequence++
	return driver.Status{Held: true, Sequence: memory.sequence}, nil
}

func (c *claim) Release(context.Context) error {
	memory.Lock()
	defer memory.Unlock()
	switch {
	case c.queued:
		c.leave()
	case c.held:
		return driver.ErrLost
	}
	return nil
}

func (c *claim) leave() {
	line := memory.lines[c.key]
	place := slices.Index(line, c)
	line, c.queued = slices.Delete(line, place, place+1), false
	if len(line) == 0 {
		delete(memory.lines, c.key)
		return
	}
	memory.lines[c.key] = line
	if place == 0 {
		line[0].listener.Wake()
	}
}
