// Package conformance checks that a backend keeps distlock's contract.
//
// A backend's test starts its store, fills in a [Harness] and calls [Run]. The
// suite uses the public API only, with separate Lockers as contenders. It puts
// each Locker behind a loopback proxy of its own, through driver.Config.Dial,
// and runs the test binary again for the holders that it kills and freezes.
//
// The checks assert what came before what, with long TTLs and generous limits. Only those
// whose subject is expiry use a short TTL. If a check misses a limit while the test process
// was paused, it shows as skipped and runs again, up to three times. Two holders always fail.
package conformance

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/grace"
	"github.com/distlock/distlock/internal/timing"
)

// A Harness lets the suite open a store and see what it contains. The suite gives
// each check a prefix of its own, and runs many checks at once.
type Harness struct {
	// URL opens the store, in this process and in its children.
	URL string
	// TTL is the shortest TTL that works reliably with the store on a busy
	// machine. The suite takes about ten times as long.
	TTL time.Duration
	// Tick is how much later than the TTL the store may expire a hold, by design.
	Tick time.Duration

	// Claims counts the holders and waiters of one name. It may be nil for a
	// backend that is not fair, whose claims are then counted with Inspect if it has that.
	Claims func(ctx context.Context, prefix, name string) (int, error)
	// Stored counts everything that the store keeps for a prefix, including
	// results. It leaves out bookkeeping whose size has a fixed bound.
	Stored func(ctx context.Context, prefix string) (int, error)
	// Drop removes a held lock from the store, as an operator would. The lock has no waiters.
	Drop func(ctx context.Context, prefix, name string) error
	// Forget removes all that the store keeps for a prefix, as if it had come back empty. The marker
	// of the grace period must not outlast a hold. Forget is nil for a backend with no driver.Markers.
	Forget func(ctx context.Context, prefix string) error
}

// A property is one clause of the contract.
type property struct {
	name   string
	checks []check
}

type check struct {
	name  string
	needs func(distlock.Guarantees) bool
	run   func(*fixture)
}

func always(distlock.Guarantees) bool          { return true }
func processes(g distlock.Guarantees) bool     { return g.AcrossProcesses }
func network(g distlock.Guarantees) bool       { return g.AcrossMachines }
func freezing(g distlock.Guarantees) bool      { return g.AcrossProcesses && g.Expiry }
func partitions(g distlock.Guarantees) bool    { return g.AcrossMachines && g.Expiry }
func fair(g distlock.Guarantees) bool          { return g.Fair }
func hasReaders(g distlock.Guarantees) bool    { return g.Readers }
func hasPermits(g distlock.Guarantees) bool    { return g.Permits }
func hasResults(g distlock.Guarantees) bool    { return g.ResultBytes > 0 }
func hasInspection(g distlock.Guarantees) bool { return g.Inspection }

func allOf(needs ...func(distlock.Guarantees) bool) func(distlock.Guarantees) bool {
	return func(g distlock.Guarantees) bool {
		for _, need := range needs {
			if !need(g) {
				return false
			}
		}
		return true
	}
}

// The properties of one stage run together, because they mostly wait.
var stages = [][]property{
	{
		mutualExclusion, deadlockFreedom, ownerOnlyRelease, renewal, toldFirst, fencing, nothingLeftBehind, fairAndQuiet,
		promptAndHonest, cleanEnd, names, readers, permits, results, inspection, service, contention, gracePeriod,
	},
	{raisedTokens}, // alone, because a store may have one counter for all prefixes
}

var adaptedStages = [][]property{
	{mutualExclusion, deadlockFreedom, ownerOnlyRelease, renewal, toldFirst, nothingLeftBehind, fairAndQuiet, promptAndHonest, cleanEnd},
}

// checksAtOnce keeps the suite within a server's limit on connections.
const checksAtOnce = 24

// Run checks every clause of the contract and every feature of the store, each in its
// own subtest. It skips only the checks that the backend's Guarantees rule out.
func Run(t *testing.T, harness Harness) {
	t.Helper()
	runStages(t, harness, stages, plain)
}

// RunAdapted checks the clauses again with a reader, and with a permit, in the
// place of a Mutex. It takes about as long as [Run].
func RunAdapted(t *testing.T, harness Harness) {
	t.Helper()
	for _, via := range []adapter{asReader, asPermit} {
		t.Run(string(via), func(t *testing.T) { runStages(t, harness, adaptedStages, via) })
	}
}

func runStages(t *testing.T, harness Harness, stages [][]property, via adapter) {
	t.Helper()
	locker, err := distlock.Open(t.Context(), harness.URL, distlock.WithTTL(harness.TTL), distlock.WithSetting(grace.KnownNew))
	if err != nil {
		t.Fatal(err)
	}
	guarantees := locker.Guarantees()
	if err := locker.Close(); err != nil {
		t.Fatal(err)
	}
	if harness.Stored == nil || harness.Drop == nil || harness.Claims == nil && guarantees.Fair {
		t.Fatal("the harness needs Stored and Drop, and Claims if the backend is fair")
	}
	if !via.offered(guarantees) {
		t.Skipf("not offered by %+v", guarantees)
	}
	if via == asPermit {
		guarantees.Fencing = false // so the checks require tokens of 0
	}
	places := make(chan struct{}, checksAtOnce)
	for _, stage := range stages {
		concurrently(stage, func(p property) {
			t.Run(p.name, func(t *testing.T) {
				concurrently(p.checks, func(c check) {
					places <- struct{}{}
					defer func() { <-places }()
					timing.Run(t, c.name, func(t *testing.T) {
						if !c.needs(guarantees) {
							t.Skipf("not promised by %+v", guarantees)
						}
						c.run(newFixture(t, harness, guarantees, via))
					})
				})
			})
		})
	}
}

// concurrently runs every item at once. t.Parallel would allow only one test for each processor.
func concurrently[T any](items []T, run func(T)) {
	var running sync.WaitGroup
	for _, item := range items {
		running.Go(func() { run(item) })
	}
	running.Wait()
}
