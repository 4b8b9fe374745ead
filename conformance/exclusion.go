package conformance

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock"
)

var mutualExclusion = property{"MutualExclusion", []check{
	{"SecondLockerIsRefused", always, func(s *scene) {
		a, b := s.open(), s.open()
		lease := s.lock(a, name)
		s.refused(b, name)
		s.refused(a, name)
		s.unlock(lease)
		lease, err := b.Mutex(name).TryLock(s.Context())
		s.must(err)
		s.refused(a, name)
		s.unlock(lease)
	}},
	{"AmongLockers", always, func(s *scene) {
		var mutexes []distlock.Mutex
		for range 4 {
			c := s.open()
			mutexes = append(mutexes, c.Mutex(name), c.Mutex(name), c.Mutex(name))
		}
		s.contend(mutexes, 10)
	}},
	{"AmongGoroutines", always, func(s *scene) {
		c := s.open()
		shared := c.Mutex(name)
		var mutexes []distlock.Mutex
		for range 50 {
			mutexes = append(mutexes, shared, c.Mutex(name))
		}
		s.contend(mutexes, 2)
	}},
	{"AmongProcesses", processes, func(s *scene) {
		const children, increments = 3, 30
		counter := filepath.Join(s.TempDir(), "counter")
		s.must(os.WriteFile(counter, []byte("0"), 0o600))
		var all []*child
		for range children {
			all = append(all, s.spawn(part{Counter: counter, Increments: increments}))
		}
		for _, c := range all {
			c.proceed()
		}
		for _, c := range all {
			c.says("done")
		}
		total, err := os.ReadFile(counter)
		s.must(err)
		if want := strconv.Itoa(children * increments); string(total) != want {
			s.Fatalf("the counter is %s, want %s", total, want)
		}
	}},
}}

// contend gives each mutex a goroutine, and checks that one is inside at a time, with rising tokens.
func (s *scene) contend(mutexes []distlock.Mutex, rounds int) {
	ctx := s.within(2 * patience)
	var inside, lastToken atomic.Int64
	together(mutexes, func(mutex distlock.Mutex) {
		for round := range rounds {
			take := mutex.Lock
			if round%4 == 1 {
				take = mutex.TryLock
			}
			lease, err := take(ctx)
			if errors.Is(err, distlock.ErrLocked) && round%4 == 1 {
				continue
			} else if err != nil {
				s.Error(err)
				return
			}
			if inside.Add(1) != 1 {
				s.Error("two holders at once")
			}
			if last := lastToken.Swap(lease.Token()); s.guarantees.Fencing && lease.Token() <= last && !s.byReader(lease.Token()) {
				s.Errorf("token %d came after %d", lease.Token(), last)
			}
			time.Sleep(time.Millisecond) // work, which leaves room for an intruder
			inside.Add(-1)
			if err := lease.Unlock(ctx); err != nil {
				s.Error(err)
			}
		}
	})
}

var fencing = property{"Fencing", []check{
	{"TokensRiseAcrossLockers", always, func(s *scene) {
		clients := []client{s.open(), s.open(), s.open()}
		last := s.cycle(clients[0], name)
		for turn := range 20 {
			token := s.cycle(clients[turn*turn%len(clients)], name)
			s.rises(last, token)
			last = token
		}
	}},
	{"TokenOfAWaiterIsNewerThanItsHolders", always, func(s *scene) {
		a, b := s.open(), s.open()
		lease := s.lock(a, name)
		waiter := s.queue(b, 2)
		s.unlock(lease)
		s.rises(lease.Token(), s.granted(waiter, patience).Token())
	}},
	{"TokensRiseAfterIdleTime", always, func(s *scene) {
		a := s.open()
		earlier := s.cycle(a, name)
		s.must(a.Close())
		s.awaitNothingStored()
		s.lasts(s.lock(s.open(), "meanwhile"), s.TTL+s.Tick)
		s.rises(earlier, s.cycle(s.open(), name))
	}},
	{"ContextCarriesTokens", always, func(s *scene) {
		a := s.open()
		outer := s.lock(a, "outer")
		s.must(a.Do(outer.Context(), name, func(ctx context.Context) error {
			if token, ok := distlock.TokenFrom(ctx, "outer"); !ok || token != outer.Token() {
				return fmt.Errorf("the outer token is %d, %t; want %d", token, ok, outer.Token())
			}
			if token, ok := distlock.TokenFrom(ctx, name); !ok || (token > 0) != s.guarantees.Fencing {
				return fmt.Errorf("the inner token is %d, %t", token, ok)
			}
			return nil
		}))
	}},
}}

var awkwardNames = []string{
	"a", "A", "a ", " a", "a/", "/a", "a/b", "a//b", "a/b/c", "ab", "{a}", "{a", "a}", "}a", "{}", "{", "a{b}c",
	".", "..", "../a", "/", "%", "%%", "%41", "%2F", "%{0}", "a:b", ":", "*", "a*", "?", "[a]", "'", `"`, `\`,
	"'; DROP TABLE t; --", "$1", "\x00", "a\x00", "a\x00b", "a\x00c", "\n", "a\r\n", "\x1b[2J", "\xff\xfe", "\xff\xfd",
	"é", "e\u0301", "锁", "🔒", "\uffff", "zookeeper", "lock-0000000001", "CON", "0", "00",
	"plumless", "buckeroo", // one CRC-32
	strings.Repeat("n", 64), strings.Repeat("n", 65), strings.Repeat("n", 300),
	strings.Repeat("n", 1023) + "a", strings.Repeat("n", 1023) + "b", strings.Repeat("\xff", 1024),
}

var names = property{"Names", []check{
	{"EachIsALockOfItsOwn", always, func(s *scene) {
		var a client
		b := s.openPatient()
		// Every name meets every other, yet no Locker holds more than a few at once.
		const atOnce = 16
		var leases []*distlock.Lease
		for i, awkward := range awkwardNames {
			if i%atOnce == 0 {
				a = s.openPatient()
			}
			lease, err := a.Mutex(awkward).TryLock(s.Context())
			s.must(err)
			leases = append(leases, lease)
		}
		for i, awkward := range awkwardNames {
			s.refused(b, awkward)
			s.unlock(leases[i])
			s.cycle(b, awkward)
		}
	}},
	{"InvalidOnesAreRefused", always, func(s *scene) {
		a := s.open()
		for _, invalid := range []string{"", strings.Repeat("n", 1025)} {
			_, err := a.Mutex(invalid).Lock(s.Context())
			s.expect("Lock", err, distlock.ErrInvalidName)
		}
	}},
	{"PrefixesAreApart", always, func(s *scene) {
		s.lock(s.open(), "xjob")
		s.lock(s.open(), name)
		_, err := s.open(distlock.WithPrefix(s.prefix + "x")).Mutex(name).TryLock(s.Context())
		s.must(err)
	}},
}}
