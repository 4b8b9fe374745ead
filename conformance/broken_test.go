package conformance_test

import (
	"strings"
	"sync"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock/conformance"
	"github.com/distlock/distlock/internal/testkit/broken"
	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/testchild"
	"github.com/distlock/distlock/internal/testkit/testserver"
	_ "github.com/distlock/distlock/redislock"
)

var checkThatFinds = map[broken.Flaw]string{
	broken.GrantsWhenBusy:     "MutualExclusion/AmongLockers",
	broken.NeverExpires:       "DeadlockFreedom/KilledHolder",
	broken.ReleasesAnyHolder:  "OwnerOnlyRelease/UnlockAfterTheStoreDroppedIt",
	broken.DoesNotRenew:       "Renewal/HolderOutlastsItsTTLAndItsContext",
	broken.TrustsSilence:      "ToldFirst/Blackhole",
	broken.CountsTokensAlone:  "Fencing/TokensRiseAcrossLockers",
	broken.KeepsWaitersPlaces: "NothingLeftBehind/CancelledWait",
	broken.Polls:              "FairAndQuiet/WaitersAreWokenAndSendOnlyHeartbeats",
	broken.CallsAnOutageBusy:  "PromptAndHonest/Cut",
	broken.LeaksAGoroutine:    "CleanEnd/NoGoroutineIsLeft",
	broken.FoldsCase:          "Names/EachIsALockOfItsOwn",
	broken.ReadsApart:         "Readers/ShareAndKeepAWriterOut",
	broken.GivesAnExtraPermit: "Permits/ThatManyHoldAndNoMore",
	broken.HidesALoss:         "ToldFirst/DroppedByTheStore",
	broken.ForgetsResults:     "Results/FunctionRunsOnce",
	broken.RoundsTokens:       "Results/OlderTokenDoesNotOverwrite",
	broken.BreaksAnyHold:      "Inspection/BreakSparesALaterHold",
}

// The suite runs in a child process, since it is meant to fail. It also runs
// with no flaw, to show that nothing else fails it.
func TestSuiteRejectsBrokenDrivers(t *testing.T) {
	if part := testchild.Part(); part != nil {
		conformance.Run(t, harness.Redis(broken.URL("redis://"+part[0], broken.Flaw(part[1])), redis.NewClient(&redis.Options{Addr: part[0]})))
		return
	}
	address := testserver.Redis(t).Address
	var running sync.WaitGroup
	defer running.Wait()
	run := func(flaw broken.Flaw, verdict string, checks ...string) {
		running.Go(func() {
			pattern := t.Name() + "/" + strings.Join(checks, "(#|$)|"+t.Name()+"/") + "(#|$)" // a repeat has a number
			child := testchild.Command(t, address, string(flaw))
			child.Args = append(child.Args, "-test.v", "-test.run", pattern)
			output, _ := child.CombinedOutput()
			for _, check := range checks {
				if !strings.Contains(string(output), "--- "+verdict+": "+t.Name()+"/"+check) {
					t.Errorf("with the flaw %q, want %s of %s:\n%s", flaw, verdict, check, output)
				}
			}
		})
	}
	var all []string
	for flaw, checks := range checkThatFinds {
		run(flaw, "FAIL", strings.Fields(checks)...)
		all = append(all, strings.Fields(checks)...)
	}
	run(broken.None, "PASS", all...)
}
