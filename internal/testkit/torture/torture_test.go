package torture

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9/logging"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/broken"
	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

var (
	faults = flag.Int("faults", 10, "faults to inject into each topology")
	trials = flag.Int("trials", 20, "holders to cut off on each backend")
	seed   = flag.Uint64("seed", 1, "the seed of the faults, or 0 for a new one")
	stores = flag.String("stores", "", "a pattern for the stores to simulate")
)

func TestMain(m *testing.M) {
	if settings := os.Getenv(clientVariable); settings != "" {
		if err := runClient(settings); err != nil {
			fmt.Fprintln(os.Stderr, "client:", err)
			os.Exit(1)
		}
		return
	}
	logging.Disable() // the harness's own clients meet dead servers
	m.Run()
}

func TestTorture(t *testing.T) {
	seed := cmp.Or(*seed, rand.Uint64N(1e9))
	t.Log("seed", seed)
	// Together they would overload a small machine, and Postgres would starve the stores that have elections.
	tortureAll(t, seed, true)
	tortureAll(t, seed, false)
}

// tortureAll runs either the SQL topologies or the others, all at once.
func tortureAll(t *testing.T, seed uint64, sql bool) {
	var running sync.WaitGroup
	defer running.Wait()
	for name, start := range topologies {
		if sql != (strings.HasPrefix(name, "postgres") || strings.HasPrefix(name, "mysql")) {
			continue
		}
		running.Go(func() {
			t.Run(name, func(t *testing.T) {
				on := start(t)
				r, v := torture(t, on, seed, cmp.Or(on.faults, *faults), time.Minute)
				t.Logf("%d faults, %d leases, %d overlaps in a window, %d late writes refused\n%v", len(r.incidents), v.leases, v.overlaps, v.refusedWrites, r.injected)
				if len(v.violations) > 0 {
					t.Errorf("seed %d: %s\nthe timeline is in %s", seed, v.violations[0], r.keepTimeline(t, v))
				}
			})
		})
	}
}

func TestBrokenDriversAreCaught(t *testing.T) {
	const tooMany = "overlap|sharing" // a run stops at the first, on whichever primitive
	var running sync.WaitGroup
	defer running.Wait()
	for flaw, want := range map[broken.Flaw]string{
		broken.GrantsWhenBusy: tooMany, broken.NeverExpires: "stall", broken.ReleasesAnyHolder: tooMany,
		broken.DoesNotRenew: tooMany, broken.TrustsSilence: tooMany, broken.CountsTokensAlone: "token",
		broken.ReadsApart: "sharing", broken.GivesAnExtraPermit: "sharing",
	} {
		running.Go(func() {
			t.Run(string(flaw), func(t *testing.T) {
				server := testserver.Redis(t)
				on := newTopology(harness.Redis(broken.URL("redis://"+server.Address, flaw), testserver.RedisClient(t, server)))
				on.TTL = time.Second
				r, v := torture(t, on, *seed, 200, 10*time.Second)
				if !slices.ContainsFunc(v.violations, regexp.MustCompile("^("+want+"):").MatchString) {
					t.Errorf("want %s, got %q\nthe timeline is in %s", want, v.violations, r.keepTimeline(t, v))
				}
			})
		})
	}
}

// Each holder is cut off at another point between two renewals, while a waiter stands ready.
func TestToldFirst(t *testing.T) {
	const ttl, atOnce = 4 * time.Second, 20
	harness.OnEachStore(t, func(t *testing.T, store harness.Store) {
		var (
			mu      sync.Mutex
			margins []time.Duration
			running sync.WaitGroup
			places  = make(chan struct{}, atOnce)
		)
		for trial := range *trials {
			places <- struct{}{}
			holder, link := locktest.OpenLinked(t, store.URL, distlock.WithTTL(ttl))
			waiter, name := locktest.Open(t, store.URL, distlock.WithTTL(ttl)), fmt.Sprint("trial-", trial)
			lease := locktest.Lock(t, holder, name)
			running.Go(func() {
				defer func() { link.Heal(); _, _ = holder.Close(), waiter.Close(); <-places }()
				told := make(chan time.Time, 1)
				context.AfterFunc(lease.Context(), func() { told <- time.Now() })
				time.AfterFunc(ttl/3+ttl/3*time.Duration(trial)/time.Duration(*trials), link.Blackhole)
				err := waiter.Do(locktest.Within(t, locktest.Timeout), name, func(context.Context) error {
					if len(told) > 0 {
						mu.Lock()
						defer mu.Unlock()
						margins = append(margins, time.Since(<-told))
					}
					return nil
				})
				if err != nil {
					t.Error(err)
				}
			})
		}
		running.Wait()
		if len(margins) != *trials {
			t.Fatalf("told first in %d of %d trials", len(margins), *trials)
		}
		t.Logf("told first in %d of %d trials, by at least %v", len(margins), *trials, slices.Min(margins).Round(time.Millisecond))
	})
}
