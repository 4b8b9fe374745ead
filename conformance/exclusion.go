package conformance

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock"
)

var mutualExclusion = property{"MutualExclusion", []check{
	{"SecondLockerIsRefused", always, func(f *fixture) {
		a, b := f.open(), f.open()
		lease := f.lock(a, name)
		f.expectRefused(b, name)
		f.expectRefused(a, name)
		f.unlock(lease)
		lease, err := b.Mutex(name).TryLock(f.Context())
		f.must(err)
		f.expectRefused(a, name)
		f.unlock(lease)
	}},
	{"AmongLockers", always, func(f *fixture) {
		f.contend(1, time.Millisecond, func(c client) distlock.Mutex { return c.Mutex(name) })
	}},
	{"AmongProcesses", processes, func(f *fixture) {
		const children, increments = 3, 30
		counter := filepath.Join(f.TempDir(), "counter")
		f.must(os.WriteFile(counter, nil, 0o600))
		var all []*child
		for range children {
			all = append(all, f.spawn(task{Counter: counter, Increments: increments, TTL: longTTL}))
		}
		for _, c := range all {
			c.proceed()
		}
		for _, c := range all {
			c.expectOutput("done")
		}
		total, err := os.ReadFile(counter)
		f.must(err)
		if want := children * increments; len(total) != want {
			f.Fatalf("the counter is %d, want %d", len(total), want)
		}
	}},
}}

// contend has three goroutines in each of four Lockers take a lock, and stay for long enough to meet
// another holder. It checks that no more than room are inside at a time, and that tokens rise.
func (f *fixture) contend(room int64, stay time.Duration, lock func(client) distlock.Mutex) {
	mutexes := slices.Repeat([]distlock.Mutex{lock(f.open()), lock(f.open()), lock(f.open()), lock(f.open())}, 3)
	ctx := f.within(2 * timeout)
	var inside, lastToken atomic.Int64
	concurrently(mutexes, func(mutex distlock.Mutex) {
		for round := range 10 {
			take := mutex.Lock
			if round%4 == 1 {
				take = mutex.TryLock
			}
			lease, err := take(ctx)
			if errors.Is(err, distlock.ErrLocked) && round%4 == 1 {
				continue
			} else if err != nil {
				f.Error(err)
				return
			}
			if holders := inside.Add(1); holders > room {
				f.Errorf("%d holders at once", holders)
			}
			last := lastToken.Swap(lease.Token())
			if room == 1 && f.guarantees.Fencing && lease.Token() <= last && !f.byReader(lease.Token()) {
				f.Errorf("token %d came after %d", lease.Token(), last)
			}
			time.Sleep(stay)
			inside.Add(-1)
			if err := lease.Unlock(ctx); err != nil {
				f.Error(err)
			}
		}
	})
}

var fencing = property{"Fencing", []check{
	{"TokensRiseAcrossLockers", always, func(f *fixture) {
		clients := []client{f.open(), f.open(), f.open()}
		last := f.cycle(clients[0], name)
		for turn := range 20 {
			token := f.cycle(clients[turn*turn%len(clients)], name)
			f.expectRising(last, token)
			last = token
		}
	}},
	{"TokenOfAWaiterIsNewerThanItsHolders", always, func(f *fixture) {
		a, b := f.open(), f.open()
		lease := f.lock(a, name)
		waiter := f.enqueue(b, 2)
		f.unlock(lease)
		f.expectRising(lease.Token(), f.awaitGrant(waiter, timeout).Token())
	}},
	{"TokensRiseAfterIdleTime", always, func(f *fixture) {
		a := f.openShortTTL()
		earlier := f.cycle(a, name)
		f.must(a.Close())
		f.awaitNothingStored()
		f.staysHeld(f.lock(f.open(), "meanwhile"), f.TTL+f.Tick)
		f.expectRising(earlier, f.cycle(f.open(), name))
	}},
}}

var awkwardNames = []string{
	"a", "A", "a ", " a", "a/", "/a", "a/b", "a//b", "a/b/c", "ab", "{a}", "{a", "a}", "}a", "{}", "{", "a{b}c",
	".", "..", "../a", "/", "%", "%%", "%41", "%2F", "%{0}", "a:b", ":", "*", "a*", "?", "[a]", "'", `"`, `\`,
	"'; DROP TABLE t; --", "$1", "\x00", "a\x00", "a\x00b", "a\x00c", "\n", "a\r\n", "\x1b[2J", "\xff\xfe", "\xff\xfd",
	"é", "e\u0301", "锁", "🔒", "\uffff", "zookeeper", "lock-0000000001", "CON", "0", "00",
	"plumless", "buckeroo", // these have the same CRC-32
	strings.Repeat("n", 64), strings.Repeat("n", 65), strings.Repeat("n", 300),
	strings.Repeat("n", 1023) + "a", strings.Repeat("n", 1023) + "b", strings.Repeat("\xff", 1024),
}

var names = property{"Names", []check{
	{"EachIsALockOfItsOwn", always, func(f *fixture) {
		var a client
		b := f.open()
		// All the names are held at once. Several Lockers share them, because a backend may limit how many one
		// Locker holds.
		const atOnce = 16
		var leases []*distlock.Lease
		for i, awkward := range awkwardNames {
			if i%atOnce == 0 {
				a = f.open()
			}
			leases = append(leases, f.take(a.Mutex(awkward).TryLock))
		}
		for i, awkward := range awkwardNames {
			f.expectRefused(b, awkward)
			f.unlock(leases[i])
			f.cycle(b, awkward)
		}
	}},
	{"PrefixesAreApart", always, func(f *fixture) {
		f.lock(f.open(), "xjob")
		f.lock(f.open(), name)
		f.take(f.open(distlock.WithPrefix(f.prefix + "x")).Mutex(name).TryLock)
	}},
	// A store may join prefix and name into one key, so these two may be one lock. Neither may end the other's hold.
	{"PrefixWithASeparatorEndsNoOtherHold", always, func(f *fixture) {
		outer := f.open()
		for _, separator := range []string{":", "/"} {
			inner := f.open(distlock.WithPrefix(f.prefix + separator + "a"))
			sides := []distlock.RWMutex{outer.RWMutex("a" + separator + name), inner.RWMutex(name)}
			for i, own := range sides {
				other := sides[1-i]
				f.checkUndisturbed(own, own.Lock, other.TryLock)
				if f.guarantees.Readers {
					f.checkUndisturbed(own, own.RLock, other.TryRLock)
				}
			}
		}
	}},
}}

// checkUndisturbed checks that a hold on own keeps writers out after another caller has come and gone.
func (f *fixture) checkUndisturbed(own distlock.Mutex, hold, visit lockFunc) {
	lease := f.take(hold)
	if err := withLock(f.Context(), visit, func(context.Context) error { return nil }); !errors.Is(err, distlock.ErrLocked) {
		f.must(err)
	}
	f.expectBusy("a writer beside the holder", own.TryLock)
	f.unlock(lease)
}
