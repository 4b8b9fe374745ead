//go:build unix

package timing_test

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/distlock/distlock/internal/timing"
)

// The tests run in a child, since they are meant to fail.
func TestMissAfterAPauseIsRepeatedAndAnOverlapIsNot(t *testing.T) {
	if os.Getenv("DISTLOCK_TEST_TIMING") != "" {
		const stop = "kill -s STOP %[1]d; sleep %[2]s; kill -s CONT %[1]d; "
		once := fmt.Sprintf(stop, os.Getpid(), "0.2")
		often := strings.Repeat(fmt.Sprintf(stop, os.Getpid(), "0.05")+"sleep 0.01; ", 8)
		for name, script := range map[string]string{"late": once, "starved": often, "overlap": once} {
			timing.Run(t, name, func(t *testing.T) {
				err := exec.Command("sh", "-c", script).Run()
				if name == "overlap" || err != nil {
					t.Error("two holders", err)
				}
				timing.Miss(t, "too late")
			})
		}
		return
	}
	child := exec.Command(os.Args[0], "-test.v")
	child.Env = append(os.Environ(), "DISTLOCK_TEST_TIMING=1")
	output, _ := child.CombinedOutput()
	for verdict, want := range map[string]int{
		"SKIP: %s/late": 3, "FAIL: %s/late": 1, "SKIP: %s/starved": 3, "SKIP: %s/overlap": 0, "FAIL: %s/overlap": 1,
	} {
		if got := strings.Count(string(output), fmt.Sprintf(verdict, t.Name())); got != want {
			t.Errorf("%q occurs %d times, want %d:\n%s", verdict, got, want, output)
		}
	}
}
