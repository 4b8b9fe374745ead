package memcachelock_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/conformance"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/faultnet"
	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

func TestConformance(t *testing.T) {
	conformance.Run(t, harness.Memcached(testserver.Memcached(t).Address))
}

func urlOf(server *testserver.Server) string { return "memcached://" + server.Address + "?" }

func ask(t *testing.T, server *testserver.Server, command string) string {
	t.Helper()
	return locktest.Succeeds(testserver.MemcachedAsk(server.Address, command))(t)
}

func clientOf(t *testing.T, server *testserver.Server) *memcache.Client {
	client := memcache.New(server.Address)
	client.Timeout = locktest.Timeout
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func TestDeclaredGuarantees(t *testing.T) {
	want := distlock.Guarantees{AcrossProcesses: true, AcrossMachines: true, Expiry: true, SurvivesReconnect: true}
	if got := locktest.Open(t, urlOf(testserver.Memcached(t))).Guarantees(); got != want {
		t.Errorf("%+v", got)
	}
}

func TestStoredFormat(t *testing.T) {
	server := testserver.Memcached(t)
	locker := locktest.Open(t, urlOf(server), distlock.WithOwner("billing"))
	for name, key := range map[string]string{
		"job":                    "distlock:job",
		"a b/é":                  "distlock:a%20b%2F%C3%A9",
		strings.Repeat("n", 241): "distlock:" + strings.Repeat("n", 241),
		strings.Repeat("n", 242): "distlock:%sha256:5c9a2d0b9e098bc3f2af4ce70fae2ab9219ed9f86e70ae02240caf562e92dd90",
	} {
		lease := locktest.Lock(t, locker, name)
		item := regexp.MustCompile(`^VA \d+ f0 t(29|30|31)\r\n[0-9a-f]{32}:\{"v":1,"owner":"billing","host":".*","pid":\d+,"mode":"exclusive","since":\d+\}\r\n$`)
		if stored := ask(t, server, "mg "+key+" v f t"); !item.MatchString(stored) {
			t.Errorf("%s has %q", key, stored)
		}
		locktest.Must(t, lease.Unlock(t.Context()))
		if stored := ask(t, server, "mg "+key+" v"); stored != "EN\r\n" {
			t.Errorf("after Unlock, %s has %q", key, stored)
		}
	}
	if stored := ask(t, server, "mg distlock:%server v t"); !regexp.MustCompile(`^VA 26 t86\d{3}\r\n[A-Z2-7]{26}\r\n$`).MatchString(stored) {
		t.Errorf("the server's id is %q", stored)
	}
	ask(t, server, "set distlock:job 0 0 15\r\ndistlock:vacant")
	locktest.UnlockAtClose(locktest.Succeeds(locker.Mutex("job").TryLock(t.Context()))(t))
}

func TestEmptyPrefixSharesLocksWithPlainAdd(t *testing.T) {
	server := testserver.Memcached(t)
	locker, client := locktest.Open(t, urlOf(server)+"prefix="), clientOf(t, server)
	locktest.Must(t, client.Add(&memcache.Item{Key: "theirs"}))
	locktest.Refused(t, locker, "theirs")
	locktest.Lock(t, locker, "ours/é")
	if err := client.Add(&memcache.Item{Key: "ours/é"}); !errors.Is(err, memcache.ErrNotStored) {
		t.Errorf("add: %v", err)
	}
	for _, name := range []string{"a b", "a\r\nflush_all", "\x7f", strings.Repeat("n", 251)} {
		if _, err := locker.Mutex(name).Lock(t.Context()); !errors.Is(err, distlock.ErrInvalidName) {
			t.Errorf("%q: %v", name, err)
		}
	}
}

// The holders are spread over the server's second, and are cut off before their first renewal.
func TestHolderIsToldFirstAtEveryPhaseOfTheClock(t *testing.T) {
	t.Parallel()
	url := urlOf(testserver.Memcached(t))
	for _, ttl := range []string{"500ms", "1s", "1.5s", "744h"} {
		_ = locktest.OpenFails(t, url+"ttl="+ttl, "cannot be kept")
	}
	var running sync.WaitGroup
	defer running.Wait()
	phase := time.NewTicker(100 * time.Millisecond)
	defer phase.Stop()
	for trial := range 10 {
		<-phase.C
		for _, ttl := range []time.Duration{2 * time.Second, 2750 * time.Millisecond} {
			name := fmt.Sprint(trial, "-", ttl)
			holder, link := locktest.OpenLinked(t, url, distlock.WithTTL(ttl))
			lease := locktest.Lock(t, holder, name)
			link.Blackhole()
			waiter := locktest.Start(locktest.Within(t, locktest.Timeout), locktest.Open(t, url), name)
			running.Go(func() {
				got := <-waiter
				if got.Err != nil || lease.Context().Err() == nil {
					t.Errorf("%s: the waiter got %v, and the holder %v", name, got.Err, lease.Context().Err())
				}
			})
		}
	}
}

func TestLongestTTLIsNotTakenForADate(t *testing.T) {
	server := testserver.Memcached(t)
	locktest.Lock(t, locktest.Open(t, urlOf(server)+"ttl=24h"), "job")
	if left := ask(t, server, "mg distlock:job t"); !regexp.MustCompile(`^HD t86(399|400|401)\r\n`).MatchString(left) {
		t.Errorf("it has %q", left)
	}
}

func TestServerThatForgetsALockGrantsNoneUntilItsHolderIsTold(t *testing.T) {
	t.Parallel()
	fill := func(t *testing.T, server *testserver.Server) {
		client := clientOf(t, server)
		size := len(locktest.Succeeds(client.Get("distlock:job"))(t).Value)
		var flood strings.Builder
		for i := range 20000 {
			fmt.Fprintf(&flood, "set %012d 0 0 %d noreply\r\n%s\r\n", i, size, strings.Repeat("x", size))
		}
		ask(t, server, flood.String()+"version")
	}
	tests := map[string]func(*testing.T){}
	for how, forget := range map[string]func(*testing.T, *testserver.Server){
		"restart":  func(_ *testing.T, server *testserver.Server) { server.Restart() },
		"flush":    func(t *testing.T, server *testserver.Server) { ask(t, server, "flush_all") },
		"eviction": fill,
	} {
		// With one list for each size, the item that was used longest ago is the one to go.
		start := func(t *testing.T) *testserver.Server {
			return testserver.Memcached(t, "--memory-limit=2", "--extended=no_lru_maintainer")
		}
		tests[how+" under a holder that is cut off"] = func(t *testing.T) {
			server := start(t)
			a, link := locktest.OpenLinked(t, urlOf(server)+"ttl=5s")
			b := locktest.Open(t, urlOf(server)+"ttl=5s")
			lease := locktest.Lock(t, a, "job")
			link.Blackhole()
			forget(t, server)
			successor := locktest.TakesOver(t, b, "job", lease)
			link.Heal()
			if err := lease.Unlock(t.Context()); !errors.Is(err, distlock.ErrLost) {
				t.Errorf("the stale Unlock: %v", err)
			}
			locktest.Must(t, successor.Unlock(t.Context()))
		}
		tests[how+" before a new process"] = func(t *testing.T) {
			server := start(t)
			locktest.Lock(t, locktest.Open(t, urlOf(server)), "job")
			forget(t, server)
			locktest.InGrace(t, locktest.OpenUnaware(t, urlOf(server)), "job")
		}
	}
	tests["eviction that goes on"] = func(t *testing.T) {
		server := testserver.Memcached(t, "--memory-limit=4")
		locker, client, entries := locktest.Open(t, urlOf(server)+"ttl=2s"), clientOf(t, server), 0
		locktest.Cycle(t, locker, "job")
		for end := time.Now().Add(3 * time.Second); time.Now().Before(end); {
			for range 64 {
				entries++
				_ = client.Set(&memcache.Item{Key: fmt.Sprint(entries), Value: make([]byte, 100<<10)}) // it may find no room
			}
			locktest.InGrace(t, locker, "job")
		}
	}
	locktest.Together(t, tests)
}

// withSlowCAS returns a Locker whose next cas, once slow is set, is held back on its link.
func withSlowCAS(t *testing.T, url string) (*distlock.Locker, *faultnet.Network, *atomic.Bool) {
	link, slow := locktest.Succeeds(faultnet.New())(t), new(atomic.Bool)
	t.Cleanup(link.Close)
	locker := locktest.Open(t, url, distlock.WithSetting(func(config *driver.Config) {
		config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := link.Dial(ctx, network, address)
			return casWatcher{conn, link, slow}, err
		}
	}))
	return locker, link, slow
}

type casWatcher struct {
	net.Conn
	link *faultnet.Network
	slow *atomic.Bool
}

func (w casWatcher) Write(request []byte) (int, error) {
	if strings.HasPrefix(string(request), "cas ") && w.slow.Swap(false) {
		w.link.HoldRequests()
	}
	return w.Conn.Write(request)
}

func TestLateCASChangesNothing(t *testing.T) {
	server := testserver.Memcached(t)
	b := locktest.Open(t, urlOf(server))
	rejected := func(counter string) func() bool {
		return func() bool { return strings.Contains(ask(t, server, "stats"), "STAT "+counter+" 1\r\n") }
	}
	t.Run("OfARelease", func(t *testing.T) {
		a, link, slow := withSlowCAS(t, urlOf(server))
		lease := locktest.Lock(t, a, "job")
		slow.Store(true)
		go func() { _ = lease.Unlock(t.Context()) }()
		locktest.Eventually(t, "the cas is on its way", func() bool { return !slow.Load() && link.Pending() > 0 })
		ask(t, server, "delete distlock:job") // as an expiry would
		successor := locktest.Lock(t, b, "job")
		link.Heal()
		locktest.Eventually(t, "the server rejects it", rejected("cas_badval"))
		locktest.Refused(t, a, "job")
		locktest.Must(t, successor.Unlock(t.Context()))
	})
	t.Run("OfAWithdrawnAcquire", func(t *testing.T) {
		a, link, slow := withSlowCAS(t, urlOf(server))
		slow.Store(true)
		ctx, cancel := context.WithCancel(t.Context())
		waiter := locktest.Start(ctx, a, "job")
		locktest.Eventually(t, "the cas is on its way", func() bool { return !slow.Load() && link.Pending() > 0 })
		cancel()
		<-waiter
		deliver := link.Strand()
		locktest.Must(t, a.Close())
		deliver()
		locktest.Eventually(t, "the server rejects it", rejected("cas_misses"))
		locktest.UnlockAtClose(locktest.Succeeds(b.Mutex("job").TryLock(t.Context()))(t))
	})
}

// With the delay, each renewal times out before it is done, and several overlap.
func TestManyLocksAreRenewedOnFewConnections(t *testing.T) {
	locktest.Timed(t, func(t *testing.T) {
		server := testserver.Memcached(t)
		locker, link := locktest.OpenLinked(t, urlOf(server)+"ttl=7s")
		link.Delay(30 * time.Millisecond)
		leases := locktest.GrantedAll(t, locktest.StartAll(t, locker, "", 200))
		locktest.Lasts(t, leases[0], 7*time.Second)
		link.Heal()
		for _, lease := range leases {
			locktest.Must(t, lease.Unlock(t.Context()))
		}
		made := regexp.MustCompile(`total_connections (\d+)`).FindStringSubmatch(ask(t, server, "stats"))[1]
		if locktest.Succeeds(strconv.Atoi(made))(t) > 50 {
			t.Errorf("%s connections were made", made)
		}
	})
}
