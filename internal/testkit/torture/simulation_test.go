package torture

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"regexp"
	"runtime"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/grace"
	"github.com/distlock/distlock/internal/joint"
	"github.com/distlock/distlock/internal/lazy"
	"github.com/distlock/distlock/internal/testkit/broken"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/simstore"
)

var simulateFor = flag.Duration("simulate", 0, "how long to simulate new seeds, or to repeat the one of -seed; 0 runs the fixed seeds")

const simulatedTTL = 2 * time.Second

// A simulatedStore has a connector for each of its servers.
type simulatedStore struct {
	servers []func(*simstore.Link) locktest.Connect
	// records, if the store has them, counts those that are left.
	records func() int
	// wakeUp is how long after a release a waiter has the lock, and tick is the step of the servers' clocks.
	wakeUp, tick time.Duration
	// forgetful lists the servers that can lose their holds.
	forgetful []*simstore.Queues
}

// queues returns servers whose sequences are far apart, and too great for a float.
func queues(count int) (store simulatedStore) {
	for i := range int64(count) {
		server := simstore.NewQueues(1<<56 + i<<20)
		server.Forgetful = true
		store.servers, store.forgetful = append(store.servers, server.Connector), append(store.forgetful, server)
	}
	return store
}

// Two servers are opened as a move, and three as a quorum.
var simulatedStores = map[string]func(seed uint64) simulatedStore{
	"core":   func(uint64) simulatedStore { return queues(1) },
	"move":   func(uint64) simulatedStore { return queues(2) },
	"quorum": func(uint64) simulatedStore { return queues(3) },
	"rows": func(seed uint64) simulatedStore {
		server := &simstore.Rows{
			Subscriptions: 7 * simulatedTTL * time.Duration(min(seed&3, 1)), FaultsEnd: time.Now().Add(12 * simulatedTTL),
		}
		return simulatedStore{
			servers: []func(*simstore.Link) locktest.Connect{server.Connector}, wakeUp: 50 * time.Millisecond,
			records: server.Count,
		}
	},
	"cas": func(seed uint64) simulatedStore {
		server := &simstore.Records{Subscriptions: 7 * simulatedTTL * time.Duration(seed&1), NoHints: seed&2 != 0, Tick: simulatedTTL / 6 * time.Duration(seed>>2&1)}
		server.StepClock(time.Duration(seed%25)*time.Hour - 12*time.Hour)
		return simulatedStore{
			servers: []func(*simstore.Link) locktest.Connect{server.Connector}, wakeUp: 50 * time.Millisecond, tick: server.Tick,
			records: func() int { records, _ := server.Backup(); return records },
		}
	},
}

// open returns a Locker that reaches each server through the link in its place.
func (s *simulation) open(links []*simstore.Link, owner string) (*distlock.Locker, error) {
	ctx, options := context.Background(), []distlock.Option{distlock.WithTTL(simulatedTTL), distlock.WithOwner(owner)}
	connector := func(i int) locktest.Connect { return broken.Connector(s.flaw, s.servers[i](links[i])) }
	if len(links) == 3 {
		return distlock.New(ctx, locktest.Opener(func(ctx context.Context, config driver.Config) (driver.Driver, error) {
			var members []*joint.Member
			peers := new(grace.Peers)
			for i := range links {
				server, _ := s.servers[i](links[i])(ctx, config) // it does no I/O
				members = append(members, &joint.Member{Name: fmt.Sprint(i), Conn: lazy.New(func(ctx context.Context) (*lazy.Store, error) {
					return grace.Protect(ctx, &lazy.Store{Driver: server, Info: server.Info()}, config, peers)
				})})
			}
			return joint.NewQuorum(ctx, members, config)
		}), options...)
	}
	from, err := distlock.New(ctx, locktest.Opener(connector(0)), options...)
	if len(links) == 1 || err != nil {
		return from, err
	}
	to, err := distlock.New(ctx, locktest.Opener(connector(1)), options...)
	if err != nil {
		_ = from.Close()
		return nil, err
	}
	move, err := distlock.Move(ctx, from, to)
	if err != nil {
		_, _ = from.Close(), to.Close()
	}
	return move, err
}

// simulate makes one run. A goroutine that is left at its end makes synctest panic.
func simulate(t *testing.T, store string, seed uint64, flaw broken.Flaw) (s *simulation, v verdict) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // fake time has no use for more, and leaves less to chance
	defer func() {
		if failure := recover(); failure != nil {
			v.violations = append(v.violations, fmt.Sprint("goroutine: ", failure))
		}
	}()
	synctest.Test(t, func(t *testing.T) {
		began := time.Now().Add(-time.Second)
		s = &simulation{
			T: t, simulatedStore: simulatedStores[store](seed), flaw: flaw, seed: seed, kept: map[string]int64{},
			history: newHistory(simulatedTTL, 10*simulatedTTL, func() time.Duration { return time.Since(began) }),
		}
		s.storm()
		s.checkBounds()
		v = s.judge()
	})
	return s, v
}

func TestSimulation(t *testing.T) {
	seeds := slices.Values([]uint64{1, 2, 4}) // each gives the store of cas another trait
	if *simulateFor > 0 {
		seeds = func(yield func(uint64) bool) {
			for end := time.Now().Add(*simulateFor); time.Now().Before(end) && yield(cmp.Or(*seed, 1+rand.Uint64N(1e9))); {
			}
		}
	}
	runs, faults, leases := 0, 0, 0
	for seed := range seeds {
		for _, store := range slices.Sorted(maps.Keys(simulatedStores)) {
			if !regexp.MustCompile(*stores).MatchString(store) {
				continue
			}
			s, v := simulate(t, store, seed, broken.None)
			if len(v.violations) > 0 {
				t.Fatalf("make simulate ON=%s SEED=%d: %s\nthe timeline is in %s", store, seed, v.violations[0], s.keepTimeline(t, v))
			}
			runs, faults, leases = runs+1, faults+len(s.incidents), leases+v.leases
		}
	}
	t.Logf("%d runs, %d faults, %d leases", runs, faults, leases)
	if leases <= faults {
		t.Error("there were too few leases to show anything")
	}
}

func TestSimulationFindsBrokenDrivers(t *testing.T) {
	for flaw, want := range symptoms {
		found := slices.ContainsFunc([]uint64{1, 2, 3, 4, 5}, func(seed uint64) bool {
			_, v := simulate(t, "core", seed, flaw)
			return v.shows(flaw)
		})
		if !found {
			t.Errorf("%s: no run found %s", flaw, want)
		}
	}
}
