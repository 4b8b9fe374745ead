package locktest

import (
	"testing"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
)

// wakeUps keeps one wake-up of a claim.
type wakeUps chan struct{}

func (w wakeUps) Lost() {}

func (w wakeUps) Wake() {
	select {
	case w <- struct{}{}:
	default:
	}
}

// HandoverTakesTwoRequests checks that a lone grant, a release and the next holder's grant
// take one request each. It uses the driver alone, so that no renewal is counted.
func HandoverTakesTwoRequests(t *testing.T, locker *distlock.Locker, requests func() int) {
	t.Helper()
	ctx, woken := t.Context(), make(wakeUps, 1)
	newClaim := func(listener driver.Listener) driver.Claim {
		return Succeeds(locker.Driver().NewClaim(driver.Request{Name: "handed", ID: format.NewClaimID(), Listener: listener}))(t)
	}
	holds := func(claim driver.Claim) bool { return Succeeds(claim.Try(ctx, true))(t).Held }
	once := func(step string, run func() bool) {
		t.Helper()
		before := requests()
		if done, sent := run(), requests()-before; !done || sent != 1 {
			t.Errorf("%s took %d requests; done: %v", step, sent, done)
		}
	}
	for range 2 { // a store may prepare a name at its first uses
		claim := newClaim(Deaf{})
		holds(claim)
		Must(t, claim.Release(ctx))
	}
	holder, waiter := newClaim(Deaf{}), newClaim(woken)
	once("a lone grant", func() bool { return holds(holder) })
	if holds(waiter) {
		t.Fatal("both hold")
	}
	once("the release", func() bool { return holder.Release(ctx) == nil })
	Eventually(t, "the waiter is woken", func() bool { return len(woken) > 0 })
	once("the next grant", func() bool { return holds(waiter) })
	Must(t, waiter.Release(ctx))
}
