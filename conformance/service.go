package conformance

import (
	"context"
	"errors"
	"math"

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
