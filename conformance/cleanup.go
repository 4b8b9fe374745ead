package conformance

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"runtime/pprof"
	"strings"
	"time"

	"github.com/distlock/distlock"
)

var nothingLeftBehind = property{"NothingLeftBehind", []check{
	{"CancelledWait", always, func(f *fixture) {
		a, b := f.open(), f.open()
		lease := f.lock(a, name)
		ctx, cancel := context.WithCancel(f.Context())
		waiter := f.start(ctx, b)
		f.awaitClaims(2)
		cancel()
		f.expect("Lock", receive(f, "Lock returns", waiter, prompt).err, context.Canceled)
		f.awaitClaims(1)
		f.unlock(lease)
		f.awaitFree(f.open())
	}},
	{"CancelledWhileTheGrantIsOnItsWay", network, func(f *fixture) {
		a := f.open()
		f.cycle(a, name)
		a.link.Delay(150 * time.Millisecond)
		_, err := a.Mutex(name).Lock(f.within(200 * time.Millisecond))
		f.expect("Lock", err, context.DeadlineExceeded)
		a.link.Heal()
		f.awaitFree(f.open())
	}},
	{"AcquireThatIsNeverAnswered", network, func(f *fixture) {
		a := f.open()
		f.cycle(a, name)
		f.keepBusy(a)
		a.link.DropReplies()
		_, err := a.Mutex(name).Lock(f.within(300 * time.Millisecond))
		f.expect("Lock", err, distlock.ErrUnavailable)
		a.link.Heal()
		f.awaitFree(f.open())
	}},
	{"EachReplyLostInTurn", network, func(f *fixture) {
		a, b := f.open(), f.open()
		for passed := range 5 {
			f.cycle(a, name)
			a.link.LoseReply(passed)
			lease := f.awaitGrant(f.start(f.Context(), a), prompt)
			if f.guarantees.SurvivesReconnect {
				f.awaitClaims(1)
				f.unlock(lease)
			} else if err := lease.Unlock(f.Context()); !errors.Is(err, distlock.ErrLost) {
				f.must(err)
			}
			a.link.Heal()
			f.awaitFree(b)
		}
	}},
	{"AcquireThatArrivesAfterItsRelease", network, func(f *fixture) {
		a, b := f.open(), f.open()
		f.cycle(a, name)
		f.keepBusy(a)
		f.eventually("the link is idle", timeout, func() bool { return a.link.Pending() == 0 })
		a.link.HoldRequests()
		ctx, cancel := context.WithCancel(f.Context())
		defer cancel()
		waiter := f.start(ctx, a)
		f.eventually("the request is on its way", timeout, func() bool { return a.link.Pending() > 0 })
		f.staysHeld(f.lock(b, "meanwhile"), 100*time.Millisecond) // lets the rest of the request reach the proxy
		deliver := a.link.Strand()
		f.unlock(f.awaitGrant(waiter, prompt))
		deliver()
		f.staysHeld(f.lock(b, "afterwards"), 300*time.Millisecond) // lets the store run the late request
		if !f.guarantees.SurvivesReconnect {
			a.link.Cut() // the late hold belongs to the old connection, and ends with it
		}
		f.awaitFree(b)
	}},
	{"ReleaseThatIsSwallowed", network, func(f *fixture) {
		a := f.open()
		f.keepBusy(a)
		lease := f.lock(a, name)
		a.link.Blackhole()
		f.expect("Unlock", lease.Unlock(f.within(100*time.Millisecond)), context.DeadlineExceeded)
		a.link.Cut()
		a.link.Heal()
		f.awaitFree(f.open())
		f.cycle(a, name)
	}},
	{"NamesNoLongerUsed", always, func(f *fixture) {
		a := f.open()
		for i := range 20 {
			f.cycle(a, fmt.Sprint("single-use-", i))
		}
		lease := f.lock(a, name)
		if f.stored() == 0 {
			f.Fatal("the harness does not see a held lock")
		}
		f.unlock(lease)
		f.awaitNothingStored()
	}},
}}

// keepBusy keeps c's session alive, so that a claim leaked on that session would never expire.
func (f *fixture) keepBusy(c client) { f.lock(c, "busy") }

func (f *fixture) stored() int {
	f.Helper()
	stored, err := f.Stored(f.Context(), f.prefix)
	f.must(err)
	return stored
}

func (f *fixture) awaitNothingStored() {
	f.Helper()
	f.eventually("the store keeps nothing for the prefix", timeout, func() bool { return f.stored() == 0 })
}

var cleanEnd = property{"CleanEnd", []check{
	{"CloseTellsHoldersAndWaitersThenReleases", always, func(f *fixture) {
		a, b := f.open(), f.open()
		lease := f.lock(a, "held")
		other := f.lock(b, name)
		waiter := f.enqueue(a, 2)
		f.must(a.Close())
		f.awaitEnd(lease.Context(), distlock.ErrClosed, prompt)
		f.expect("the waiter", receive(f, "Lock returns", waiter, prompt).err, distlock.ErrClosed)
		f.take(b.Mutex("held").TryLock)
		f.awaitClaims(1)
		f.unlock(other)
		_, err := a.Mutex(name).Lock(f.Context())
		f.expect("Lock after Close", err, distlock.ErrClosed)
		f.must(a.Close())
	}},
	{"NoGoroutineIsLeft", always, func(f *fixture) { f.checkNoLeak(func(client) {}) }},
	{"NoGoroutineIsLeftInAnOutage", network, func(f *fixture) { f.checkNoLeak(func(a client) { a.link.Blackhole() }) }},
}}

// checkNoLeak finds the goroutines of one Locker by a profiler label, which they inherit.
func (f *fixture) checkNoLeak(disturb func(client)) {
	f.lock(f.open(), name)
	f.awaitClaims(1) // it may open a Locker, which must not get the label
	pprof.Do(f.Context(), pprof.Labels("locker", f.prefix), func(context.Context) {
		a := f.openShortTTL() // its renewals start goroutines too
		lease := f.lock(a, "held")
		waiter := f.enqueue(a, 2)
		f.staysHeld(lease, f.TTL/2)
		disturb(a)
		closed := make(chan error, 1)
		go func() { closed <- a.Close() }()
		f.must(receive(f, "Close returns", closed, 5*time.Second+prompt))
		receive(f, "Lock returns", waiter, prompt)
	})
	var left string
	defer func() {
		if left != "" {
			f.Log(left)
		}
	}()
	f.eventually("the Locker's goroutines are gone", prompt, func() bool {
		var profile bytes.Buffer
		f.must(pprof.Lookup("goroutine").WriteTo(&profile, 1))
		left = ""
		for stack := range strings.SplitSeq(profile.String(), "\n\n") {
			if strings.Contains(stack, f.prefix) {
				left += stack + "\n"
			}
		}
		return left == ""
	})
}
