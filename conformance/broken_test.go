package conformance_test

import (
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock/conformance"
	"github.com/distlock/distlock/internal/testkit/broken"
	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	_ "github.com/distlock/distlock/redislock"
)

const flawVariable, addressVariable = "DISTLOCK_TEST_FLAW", "DISTLOCK_TEST_REDIS"

// The suite runs in a child process, since it is meant to fail. Each check also
// runs without the flaw, to show that nothing else fails it.
func TestSuiteRejectsBrokenDrivers(t *testing.T) {
	if flaw := os.Getenv(flawVariable); flaw != "" {
		address := os.Getenv(addressVariable)
		conformance.Run(t, harness.Redis(broken.URL("redis://"+address, broken.Flaw(flaw)), redis.NewClient(&redis.Options{Addr: address})))
		return
	}
	server, self, name := testserver.Redis(t), locktest.Succeeds(os.Executable())(t), t.Name()
	var running sync.WaitGroup
	defer running.Wait()
	for check, brokenBy := range map[string]broken.Flaw{
		"MutualExclusion/AmongLockers":                      broken.GrantsWhenBusy,
		"DeadlockFreedom/KilledHolder":                      broken.NeverExpires,
		"OwnerOnlyRelease/UnlockAfterTheStoreDroppedIt":     broken.ReleasesAnyHolder,
		"Renewal/HolderOutlastsItsTTLAndItsContext":         broken.DoesNotRenew,
		"ToldFirst/Blackhole":                               broken.TrustsSilence,
		"Fencing/TokensRiseAcrossLockers":                   broken.CountsTokensAlone,
		"NothingLeftBehind/CancelledWait":                   broken.KeepsWaitersPlaces,
		"FairAndQuiet/WaitersAreWokenAndSendOnlyHeartbeats": broken.Polls,
		"PromptAndHonest/Cut":                               broken.CallsAnOutageBusy,
		"CleanEnd/NoGoroutineIsLeft":                        broken.LeaksAGoroutine,
		"Names/EachIsALockOfItsOwn":                         broken.FoldsCase,

		"Readers/ShareAndKeepAWriterOut":                    broken.ReadsApart,
		"Permits/ThatManyHoldAndNoMore":                     broken.GivesAnExtraPermit,
		"SeveralNames/LosingOneEndsTheLease":                broken.HidesALoss,
		"Leadership/SuccessorStartsOnceTheLeaderHasWoundUp": broken.DoesNotRenew,
		"Results/FunctionRunsOnce":                          broken.ForgetsResults,
		"Results/OlderTokenDoesNotOverwrite":                broken.RoundsTokens,
		"Inspection/BreakSparesALaterHold":                  broken.BreaksAnyHold,
	} {
		running.Go(func() {
			t.Run(check, func(t *testing.T) {
				for flaw, verdict := range map[broken.Flaw]string{broken.None: "PASS", brokenBy: "FAIL"} {
					child := exec.CommandContext(t.Context(), self, "-test.v", "-test.run", name+"/"+check+"$")
					child.Env = append(os.Environ(), flawVariable+"="+string(flaw), addressVariable+"="+server.Address)
					if output, _ := child.CombinedOutput(); !strings.Contains(string(output), "--- "+verdict+": "+name+"/"+check) {
						t.Errorf("with the flaw %q, want %s:\n%s", flaw, verdict, output)
					}
				}
			})
		})
	}
}
