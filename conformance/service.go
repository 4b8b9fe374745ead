package conformance

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/distlock/distlock"
)

var service = property{"Service", []check{
	{"PingAnswersAndLeavesNothing", always, func(f *fixture) {
		a := f.open()
		f.must(a.Ping(f.Context()))
		f.awaitNothingStored()
		f.must(a.Close())
		f.expect("Ping after Close", a.Ping(f.Context()), distlock.ErrClosed)
	}},
	{"PingReportsAnOutage", network, func(f *fixture) {
		a := f.openShortTTL()
		for _, fault := range []func(){a.link.Blackhole, a.link.Cut} {
			fault()
			f.expect("Ping", a.Ping(f.within(timeout)), distlock.ErrUnavailable, context.DeadlineExceeded)
			a.link.Heal()
			f.eventually("Ping succeeds again", timeout, func() bool { return a.Ping(f.Context()) == nil })
		}
	}},
	{"WatchFollowsTheHolder", hasInspection, func(f *fixture) {
		a, b, watcher := f.open(distlock.WithOwner("a")), f.open(distlock.WithOwner("b")), f.open()
		lease := f.lock(a, name)
		seen := f.watch(watcher)
		if first := receive(f, "Watch yields the present state", seen, prompt); first.err != nil || len(first.Holders) != 1 {
			f.Fatalf("the first item is %+v", first)
		}
		f.unlock(lease)
		f.awaitOwner(seen, "", prompt)
		f.lock(b, name)
		f.awaitOwner(seen, "b", prompt)
		f.must(watcher.Close())
		var last sighting
		for last = range seen {
		}
		f.expect("the last item", last.err, distlock.ErrClosed)
	}},
	{"WatchGoesOnAfterAnOutage", allOf(hasInspection, network), func(f *fixture) {
		a, watcher := f.open(distlock.WithOwner("a")), f.open()
		seen := f.watch(watcher)
		f.awaitOwner(seen, "", prompt)
		watcher.link.Cut()
		f.expect("Watch", receive(f, "Watch reports the outage", seen, timeout).err, distlock.ErrUnavailable)
		f.lock(a, name)
		watcher.link.Heal()
		f.awaitOwner(seen, "a", timeout)
	}},
}}

var raisedTokens = property{"RaisedTokens", []check{
	{"CoverWaitersAndNewNames", always, func(f *fixture) {
		a, b, operator := f.open(), f.open(), f.open()
		if operator.Driver().Info().Tokens == nil {
			f.expect("RaiseTokens", operator.RaiseTokens(f.Context(), 1), errors.ErrUnsupported)
			return
		}
		lease := f.lock(a, name)
		waiter := f.enqueue(b, 2)
		above := lease.Token() + 1<<40
		f.must(operator.RaiseTokens(f.Context(), above))
		f.must(operator.RaiseTokens(f.Context(), 1))
		if err := operator.RaiseTokens(f.Context(), math.MaxInt64); err == nil {
			f.Fatal("the store accepted a number from which it cannot count")
		}
		f.unlock(lease)
		next := f.awaitGrant(waiter, timeout)
		f.expectRising(above, next.Token())
		f.unlock(next)
		f.expectRising(next.Token(), f.cycle(a, name))
		f.expectRising(above, f.cycle(f.open(), "never used before"))
	}},
}}

// A sighting is one item of Watch.
type sighting struct {
	distlock.Line
	err error
}

func (f *fixture) watch(c client) <-chan sighting {
	seen := make(chan sighting, 1024)
	go func() {
		defer close(seen)
		for line, err := range c.Watch(f.Context(), name) {
			seen <- sighting{line, err}
		}
	}()
	return seen
}

// awaitOwner waits until Watch shows one holder with that label, or none if the label is empty.
func (f *fixture) awaitOwner(seen <-chan sighting, owner string, limit time.Duration) {
	f.Helper()
	for deadline := time.Now().Add(limit); ; {
		got := receive(f, fmt.Sprintf("Watch shows the holder %q", owner), seen, time.Until(deadline))
		if got.Name != name {
			f.Fatalf("Watch stopped, or yielded %+v", got)
		}
		if got.err == nil && (owner == "" && len(got.Holders) == 0 || len(got.Holders) == 1 && owner != "" && got.Holders[0].Owner == owner) {
			return
		}
	}
}
