// Package conformance checks that a backend keeps distlock's contract.
//
// A backend's test starts its store, fills in a [Harness] and calls [Run]. The
// suite uses the public API only, with separate Lockers as contenders. It puts
// each Locker behind a loopback proxy of its own, through driver.Config.Dial,
// and runs the test binary again for the holders that it kills and freezes.
package conformance

import (
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/distlock/distlock"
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
	// backend that is not fair.
	Claims func(ctx context.Context, prefix, name string) (int, error)
	// Stored counts everything that the store keeps for a prefix, including
	// results. It leaves out bookkeeping whose size has a fixed bound.
	Stored func(ctx context.Context, prefix string) (int, error)
	// Drop removes a held lock from the store, as an operator would. The lock has no waiters.
	Drop func(ctx context.Context, prefix, name string) error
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

// The properties of one stage run concurrently, because they mostly wait. Those that
// keep the processor busy are in another stage than those that measure time.
var stages = [][]property{
	{mutualExclusion, fencing, names, results, declared},
	{deadlockFreedom, ownerOnlyRelease, renewal, toldFirst},
	{nothingLeftBehind, cleanEnd, inspection},
	{fairAndQuiet, promptAndHonest, service},
	{readers, leadership}, // apart from the next stage, because together they open too many connections at once
	{permits, severalNames},
	{raisedTokens}, // alone, because a store may have one counter for all prefixes
}

var adaptedStages = [][]property{
	{mutualExclusion, nothingLeftBehind},
	{deadlockFreedom, ownerOnlyRelease, renewal, toldFirst},
	{fairAndQuiet, promptAndHonest, cleanEnd},
}

// checksOfDo lists the checks of Locker.Do. RunAdapted leaves them out, because the other primitives have no Do.
var checksOfDo = []string{
	"NestedLockShowsTheLossOfTheOuter", "CloseLetsFunctionsReturn", "DoReleasesAfterAnErrorOrAPanic", "SlowReleaseDoesNotFailTheWork",
}

// Run checks every clause of the contract and every primitive, each in its own
// subtest. It skips only the checks that the backend's Guarantees rule out.
func Run(t *testing.T, harness Harness) {
	t.Helper()
	runStages(t, harness, stages, plain)
}

// RunAdapted checks the clauses again with a reader, a permit and a lock on
// several names in the place of a Mutex. It takes twice as long as [Run].
func RunAdapted(t *testing.T, harness Harness) {
	t.Helper()
	for _, via := range []adapter{asReader, asPermit, asSeveral} {
		t.Run(string(via), func(t *testing.T) { runStages(t, harness, adaptedStages, via) })
	}
}

func runStages(t *testing.T, harness Harness, stages [][]property, via adapter) {
	t.Helper()
	locker, err := distlock.Open(t.Context(), harness.URL, distlock.WithTTL(harness.TTL))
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
	if via == asPermit || via == asSeveral {
		guarantees.Fencing = false // so the checks require tokens of 0
	}
	for _, stage := range stages {
		concurrently(stage, func(p property) {
			t.Run(p.name, func(t *testing.T) {
				logPauses(t)
				concurrently(p.checks, func(c check) {
					if via != plain && slices.Contains(checksOfDo, c.name) {
						return
					}
					t.Run(c.name, func(t *testing.T) {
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

// logPauses notes each time that this process could not run, until t ends. A check that
// fails during such a pause may have missed its time limit through no fault of the backend.
func logPauses(t *testing.T) {
	const step, shortest = 50 * time.Millisecond, 150 * time.Millisecond
	var watching sync.WaitGroup
	t.Cleanup(watching.Wait)
	start := time.Now()
	watching.Go(func() {
		for t.Context().Err() == nil {
			due := time.Now().Add(step)
			time.Sleep(step)
			if pause := time.Since(due); pause >= shortest {
				t.Logf("the test process did not run for %.2fs, from %.2fs after these checks began", pause.Seconds(), due.Sub(start).Seconds())
			}
		}
	})
}

// concurrently runs every item at once. t.Parallel would allow only one test for each processor.
func concurrently[T any](items []T, run func(T)) {
	var running sync.WaitGroup
	for _, item := range items {
		running.Go(func() { run(item) })
	}
	running.Wait()
}
