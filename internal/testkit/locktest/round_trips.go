package locktest

import (
	"testing"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/faultnet"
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

func claimToHand(t *testing.T, locker *distlock.Locker, listener driver.Listener) driver.Claim {
	return Succeeds(locker.Driver().NewClaim(driver.Request{Name: "handed", ID: format.NewClaimID(), Listener: listener}))(t)
}

// HandoverTakesTwoRequests checks that a lone grant, a release and the next holder's grant
// take one request each. It uses the driver alone, so that no renewal is counted.
func HandoverTakesTwoRequests(t *testing.T, locker *distlock.Locker, requests func() int) {
	t.Helper()
	ctx, woken := t.Context(), make(wakeUps, 1)
	holds := func(claim driver.Claim) bool { return Succeeds(claim.Try(ctx, true))(t).Held }
	once := func(step string, run func() bool) {
		t.Helper()
		before := requests()
		if done, sent := run(), requests()-before; !done || sent != 1 {
			t.Errorf("%s took %d requests; done: %v", step, sent, done)
		}
	}
	for range 2 { // a store may prepare a name at its first uses
		claim := claimToHand(t, locker, Deaf{})
		holds(claim)
		Must(t, claim.Release(ctx))
	}
	holder, waiter := claimToHand(t, locker, Deaf{}), claimToHand(t, locker, woken)
	once("a lone grant", func() bool { return holds(holder) })
	if holds(waiter) {
		t.Fatal("both hold")
	}
	once("the release", func() bool { return holder.Release(ctx) == nil })
	Eventually(t, "the waiter is woken", func() bool { return len(woken) > 0 })
	once("the next grant", func() bool { return holds(waiter) })
	Must(t, waiter.Release(ctx))
}

// PolledHandoverTakesTwoRoundTrips is the same check for a store whose waiters poll. Apart from the
// polls, the release and the next grant each send that many messages, and none waits for another's answer.
func PolledHandoverTakesTwoRoundTrips(t *testing.T, url string, messages int) {
	t.Helper()
	ctx, woken := t.Context(), make(wakeUps, 1)
	from, linkOfHolder := OpenLinked(t, url)
	to, linkOfWaiter := OpenLinked(t, url)
	inOneRoundTrip := func(step string, link *faultnet.Network, run func() bool) {
		t.Helper()
		before, result := link.Requests(), make(chan bool, 1)
		link.HoldRequests()
		go func() { result <- run() }()
		Eventually(t, step+" has sent its messages", func() bool { return link.Requests()-before >= messages })
		link.Heal()
		if done, sent := <-result, link.Requests()-before; !done || sent != messages {
			t.Errorf("%s took %d messages; done: %v", step, sent, done)
		}
	}
	Cycle(t, to, "handed") // connects
	holder, waiter := claimToHand(t, from, Deaf{}), claimToHand(t, to, woken)
	if !Succeeds(holder.Try(ctx, true))(t).Held || Succeeds(waiter.Try(ctx, true))(t).Held {
		t.Fatal("the first claim must hold, and the second must wait")
	}
	Must(t, from.Driver().Renew(ctx, []driver.Claim{holder})[0].Err) // this shows the holder that somebody waits
	inOneRoundTrip("the release", linkOfHolder, func() bool { return holder.Release(ctx) == nil })
	Eventually(t, "the waiter is woken", func() bool { return len(woken) > 0 })
	inOneRoundTrip("the next grant", linkOfWaiter, func() bool {
		status, err := waiter.Try(ctx, true)
		return err == nil && status.Held
	})
	Must(t, waiter.Release(ctx))
}
