package all_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/distlock/distlock"
	_ "github.com/distlock/distlock/all"
	"github.com/distlock/distlock/conformance"
	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testchild"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/internal/timing"
)

// The checks of one store share its server, and run in turn.
func TestEachStore(t *testing.T) {
	if part := testchild.Part(); part != nil {
		meetFaults(t, part[0])
		return
	}
	t.Parallel()
	onAnyServer := func(t *testing.T, url string) {
		t.Run("LazyLockerStartsWithoutItsStoreAndShowsLabels", func(t *testing.T) { startsLazily(t, url+"&prefix=lazy") })
		if !strings.HasPrefix(url, "memcached") {
			t.Run("PartitionsAreShared", func(t *testing.T) { sharesPartitions(t, url+"&prefix=partitions") })
		}
		// Client libraries print through the process's own loggers, so a child meets the faults.
		t.Run("NothingIsPrintedWithoutALogger", func(t *testing.T) {
			if output, _ := testchild.Command(t, url+"&prefix=quiet").CombinedOutput(); string(output) != "PASS\n" {
				t.Errorf("it printed:\n%s", output)
			}
		})
	}
	locktest.Together(t, map[string]func(*testing.T){
		"mysql": func(t *testing.T) {
			url := testserver.MySQLURL(testserver.MySQL(t).Address)
			for mode, connections := range map[string]int{"named": 2, "lease": 1} {
				store := harness.Store{Harness: conformance.Harness{URL: url + "&mode=" + mode}}
				timing.Run(t, mode+"/LoneCycleTakesTwoRoundTrips", func(t *testing.T) { takesTwoRoundTrips(t, store) })
				timing.Run(t, mode+"/ConcurrentRequestsShareRoundTrips", func(t *testing.T) { sharesRoundTrips(t, store.URL) })
				t.Run(mode+"/HandoverTakesTwoRoundTripsAndAPoll", func(t *testing.T) {
					locktest.PolledHandoverTakesTwoRoundTrips(t, store.URL+"&prefix=handover&lock_delay=0s&ttl=1m", connections)
				})
			}
			onAnyServer(t, url)
		},
		"memcached": func(t *testing.T) { onAnyServer(t, "memcached://"+testserver.Memcached(t).Address+"?") },
		"server": func(t *testing.T) {
			harness.OnEachStore(t, func(t *testing.T, store harness.Store) {
				timing.Run(t, "LoneCycleTakesTwoRoundTrips", func(t *testing.T) { takesTwoRoundTrips(t, store) })
				timing.Run(t, "ConcurrentRequestsShareRoundTrips", func(t *testing.T) { sharesRoundTrips(t, store.URL) })
				t.Run("HandoverTakesOneReleaseAndOneRequestAtMost", func(t *testing.T) { handsOverDirectly(t, store) })
				t.Run("BrokenHolderIsToldAtOnce", func(t *testing.T) { tellsABrokenHolder(t, store.URL+"&prefix=broken") })
				t.Run("MoveToAnotherPrefix", func(t *testing.T) { movesWithin(t, store.URL) })
				onAnyServer(t, store.URL)
				timing.Run(t, "ServerThatIsDownForTwoTTLsEndsTheLease", func(t *testing.T) { outlastsACrash(t, store) })
			}, testserver.ZooKeeperNoReaping) // to make a reaped parent again costs two round trips
		},
	})
}

// rareHeartbeats is the longest TTL that ZooKeeper grants. Its renewals are too rare to count.
var rareHeartbeats = distlock.WithTTL(time.Minute)

func takesTwoRoundTrips(t *testing.T, store harness.Store) {
	const cycles = 20
	locker, link := locktest.OpenLinked(t, store.URL+"&prefix=lone", rareHeartbeats)
	locktest.Cycle(t, locker, "job") // connects, and loads scripts
	locktest.Cycle(t, locker, "job") // keeps ZooKeeper's parent
	requests := link.Requests
	if strings.HasPrefix(store.URL, "etcd") {
		requests = store.Server.Requests // HTTP/2 sends frames of its own
	}
	before := requests()
	for range cycles {
		locktest.Cycle(t, locker, "job")
	}
	want := 2 * cycles
	// There the companion lock has a connection of its own. In named mode its message travels beside the entry's.
	if strings.HasSuffix(store.URL, "mode=named") || strings.HasSuffix(store.URL, "mode=row") {
		want *= 2
	}
	if sent := requests() - before; sent != want { // a hold that a pause prolongs sends more
		timing.Miss(t, "%d round trips for %d cycles", sent, cycles)
	}
}

func handsOverDirectly(t *testing.T, store harness.Store) {
	url := store.URL + "&prefix=handover&lock_delay=0s" // holders then do not look at the marker
	operator := locktest.Open(t, url)
	a, linkOfA := locktest.OpenLinked(t, url, rareHeartbeats)
	b, linkOfB := locktest.OpenLinked(t, url, rareHeartbeats)
	requests, want := func() int { return linkOfA.Requests() + linkOfB.Requests() }, 2
	switch {
	case strings.HasPrefix(url, "etcd"):
		requests = store.Server.Transactions // HTTP/2 sends frames of its own, and watches end in the background
	case strings.HasPrefix(url, "redis"), strings.Contains(url, "mode=lease"):
		want = 1 // the notice has the hold
	case strings.HasPrefix(url, "postgres"):
		want = 3 // the companion lock is released beside the entry
	}
	locktest.Cycle(t, b, "job")
	lease, counts := locktest.Lock(t, a, "job"), []int{}
	// A renewal can only add to a count, so one handover that is direct is enough.
	for len(counts) == 0 || slices.Min(counts) > want {
		if len(counts) == 5 {
			t.Fatalf("handovers took %v requests, and should take %d", counts, want)
		}
		turn := locktest.Start(t.Context(), b, "job")
		locktest.Eventually(t, "the waiter has queued", func() bool {
			line, err := operator.Inspect(t.Context(), "job")
			return err == nil && len(line.Waiters) == 1
		})
		locktest.Lasts(t, lease, 500*time.Millisecond) // the holder records its token, and the waiter begins to listen
		before := requests()
		locktest.Must(t, lease.Unlock(t.Context()))
		lease, a, b = locktest.Granted(t, turn, locktest.Timeout), b, a
		counts = append(counts, requests()-before)
	}
	if slices.Min(counts) == 0 {
		t.Error("the release was not counted")
	}
}

func sharesRoundTrips(t *testing.T, url string) {
	if strings.HasSuffix(url, "mode=row") {
		return // it has a connection for each lock
	}
	const callers = 64
	// Close may leave some of the holds to expire, so each run needs a prefix of its own.
	locker, link := locktest.OpenLinked(t, fmt.Sprint(url, "&prefix=shared", time.Now().UnixNano()), rareHeartbeats)
	defer link.Heal()
	locktest.Cycle(t, locker, "job")
	if strings.HasPrefix(url, "zk") { // a batch cannot make a parent, which a name keeps from its second use
		for i := range 2 * callers {
			locktest.Cycle(t, locker, fmt.Sprint(i/2))
		}
	}
	link.Delay(100 * time.Millisecond)
	before := link.Requests()
	locktest.GrantedAll(t, locktest.StartAll(t, locker, "", callers))
	if sent := link.Requests() - before; sent > callers/4 {
		timing.Miss(t, "%d writes for %d callers", sent, callers)
	}
}

func tellsABrokenHolder(t *testing.T, url string) {
	ctx, locker, operator := t.Context(), locktest.Open(t, url, rareHeartbeats), locktest.Open(t, url)
	lease := locktest.Lock(t, locker, "stuck")
	locktest.Lasts(t, lease, 500*time.Millisecond) // it may start to listen a little after the grant
	locktest.Must(t, operator.Break(ctx, locktest.Succeeds(operator.Inspect(ctx, "stuck"))(t).Holders[0]))
	locktest.Lost(t, lease, locktest.Prompt)
}

func startsLazily(t *testing.T, url string) {
	locker, link := locktest.OpenLinked(t, url+"&connect=lazy")
	if link.Requests() > 0 || !locker.Guarantees().AcrossMachines {
		t.Errorf("Open sent %d requests, and declares %+v", link.Requests(), locker.Guarantees())
	}
	link.Cut()
	if err := locker.Ping(locktest.Within(t, time.Second)); !errors.Is(err, distlock.ErrUnavailable) {
		t.Errorf("Ping: %v", err)
	}
	link.Heal()
	locktest.UnlockAtClose(locktest.Succeeds(locker.Mutex("job", distlock.WithLabel("10.0.0.7:80")).Lock(locktest.Within(t, locktest.Timeout)))(t))
	if !locker.Guarantees().Inspection {
		return
	}
	for line, err := range locktest.Open(t, url).Watch(locktest.Within(t, locktest.Timeout), "job") {
		if err == nil && len(line.Holders) == 1 && line.Holders[0].Owner == "10.0.0.7:80" {
			return
		}
	}
	t.Error("the label was not shown")
}

func meetFaults(t *testing.T, url string) {
	locker, link := locktest.OpenLinked(t, url, distlock.WithTTL(2*time.Second))
	for _, fault := range []func(){link.Cut, link.Blackhole} {
		lease := locktest.Lock(t, locker, "job")
		fault()
		locktest.Lost(t, lease, locktest.Timeout)
		if _, err := locker.Mutex("job").TryLock(t.Context()); err == nil {
			t.Error("it locked during a fault")
		}
		link.Heal()
	}
	locktest.Must(t, locker.Close())
}

func outlastsACrash(t *testing.T, store harness.Store) {
	ttl := distlock.WithTTL(store.TTL)
	a, b := locktest.Open(t, store.URL, ttl), locktest.Open(t, store.URL, ttl)
	lease := locktest.Lock(t, a, "job")
	waiter := locktest.Start(t.Context(), b, "job")
	locktest.Claims(t, store.Claims, "job", 2)
	store.Server.Kill()
	func() {
		defer store.Server.Start()
		locktest.Lost(t, lease, locktest.Timeout)
		if _, err := a.Mutex("other", distlock.WithWait(store.TTL)).Lock(t.Context()); !errors.Is(err, distlock.ErrUnavailable) {
			t.Errorf("while it is down: %v", err)
		}
	}()
	store.Server.AwaitReady()

	successor := locktest.Granted(t, waiter, locktest.Timeout)
	if successor.Token() <= lease.Token() {
		t.Errorf("token %d came after %d", successor.Token(), lease.Token())
	}
	if err := lease.Unlock(t.Context()); !errors.Is(err, distlock.ErrLost) {
		t.Errorf("the stale Unlock: %v", err)
	}
	locktest.Lasts(t, successor, store.TTL/2)
	locktest.Must(t, successor.Unlock(t.Context()))
	locktest.Lasts(t, locktest.Lock(t, a, "job"), store.TTL)
}

func TestLongListHasEveryPage(t *testing.T) {
	harness.OnEachStore(t, func(t *testing.T, store harness.Store) {
		locker, listed := locktest.Open(t, store.URL), 0
		if strings.HasSuffix(store.URL, "mode=row") {
			return // it has a connection for each lock
		}
		held := locktest.GrantedAll(t, locktest.StartAll(t, locker, "order:/", 1200))
		for _, err := range locktest.Open(t, store.URL).List(t.Context(), "order:") {
			locktest.Must(t, err)
			listed++
		}
		if listed != len(held) {
			t.Errorf("%d locks are listed", listed)
		}
		if strings.HasPrefix(store.URL, "postgres") {
			return // its records are apart from other data, whatever the prefix
		}
		var refusal error
		for _, refusal = range locktest.Open(t, store.URL+"&prefix=").List(t.Context(), "") {
		}
		if !errors.Is(refusal, errors.ErrUnsupported) {
			t.Errorf("List with an empty prefix: %v", refusal)
		}
	})
}

func heapInUse() int64 {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestLongSingleUseNamesLeaveNothingThatGrows(t *testing.T) {
	const names, atOnce = 20000, 64
	var (
		stores  []harness.Store
		lockers []*distlock.Locker
		firsts  []int64
	)
	for _, start := range harness.Stores() {
		store := start(t)
		locker := locktest.Open(t, store.URL)
		stores, lockers, firsts = append(stores, store), append(lockers, locker), append(firsts, locktest.Cycle(t, locker, "key-0"))
	}
	use := func(from, to int) {
		var running sync.WaitGroup
		for worker := range atOnce * len(lockers) {
			running.Go(func() {
				for i := from + worker%atOnce; i < to && !t.Failed(); i += atOnce {
					if err := lockers[worker/atOnce].Do(t.Context(), fmt.Sprint("key-", i), func(context.Context) error { return nil }); err != nil {
						t.Error(err)
					}
				}
			})
		}
		running.Wait()
	}
	use(0, names/10)
	before := heapInUse()
	use(names/10, names)
	if grown := heapInUse() - before; grown > names*32 {
		t.Errorf("the heap grew by %d bytes", grown)
	}
	for i, store := range stores {
		locktest.Eventually(t, store.URL+" keeps nothing", func() bool { return locktest.Succeeds(store.Stored(t.Context(), "distlock"))(t) == 0 })
		if again := locktest.Cycle(t, lockers[i], "key-0"); again <= firsts[i] {
			t.Errorf("%s: token %d came after %d", store.URL, again, firsts[i])
		}
	}
}
