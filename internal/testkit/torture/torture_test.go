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

func TestLongTorture(t *testing.T) {
	seed := cmp.Or(*seed, rand.Uint64N(1e9))
	t.Log("seed", seed)
	for _, batch := range batches {
		tests := map[string]func(*testing.T){}
		for name, start := range batch {
			tests[name] = func(t *testing.T) {
				on := start(t)
				r, v := torture(t, on, seed, cmp.Or(on.faults, *faults), time.Minute)
				t.Logf("%d faults, %d leases, %d late writes refused\n%v", len(r.incidents), v.leases, v.refusedWrites, r.injected)
				if len(v.violations) > 0 {
					t.Errorf("seed %d: %s\nthe timeline is in %s", seed, v.violations[0], r.keepTimeline(t, v))
				}
			}
		}
		locktest.Together(t, tests)
	}
}

// The simulation tests the checker on every flaw. These show that real faults and reports reach it.
func TestLongTortureFindsBrokenDrivers(t *testing.T) {
	tests := map[string]func(*testing.T){}
	for _, flaw := range []broken.Flaw{broken.NeverExpires, broken.TrustsSilence, broken.GivesAnExtraPermit} {
		tests[string(flaw)] = func(t *testing.T) {
			server := testserver.Redis(t)
			on := newTopology(harness.Redis(broken.URL("redis://"+server.Address, flaw), testserver.RedisClient(t, server)))
			on.TTL = time.Second
			if r, v := torture(t, on, *seed, 200, 10*time.Second); !v.shows(flaw) {
				t.Errorf("got %q\nthe timeline is in %s", v.violations, r.keepTimeline(t, v))
			}
		}
	}
	locktest.Together(t, tests)
}

// symptoms says which kinds of violation each flaw must cause.
var symptoms = map[broken.Flaw]string{
	broken.GrantsWhenBusy: "overlap|sharing", broken.NeverExpires: "stall", broken.ReleasesAnyHolder: "overlap|sharing",
	broken.DoesNotRenew: "overlap|sharing", broken.TrustsSilence: "overlap|sharing", broken.CountsTokensAlone: "token",
	broken.KeepsWaitersPlaces: "left", broken.Polls: "noise", broken.CallsAnOutageBusy: "refusal",
	broken.LeaksAGoroutine: "goroutine", broken.FoldsCase: "refusal", broken.ReadsApart: "sharing",
	broken.GivesAnExtraPermit: "sharing", broken.HidesALoss: "untold", broken.ForgetsResults: "result",
	broken.RoundsTokens: "result", broken.BreaksAnyHold: "overlap|spared",
}

func (v verdict) shows(flaw broken.Flaw) bool {
	return slices.ContainsFunc(v.violations, regexp.MustCompile("^("+symptoms[flaw]+"):").MatchString)
}

// Each holder is cut off at another point between two renewals, while a waiter stands ready.
func TestLongToldFirst(t *testing.T) {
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
