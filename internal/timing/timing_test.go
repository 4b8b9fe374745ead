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
		for _, name := range []string{"late", "overlap"} {
			timing.Run(t, name, func(t *testing.T) {
				err := exec.Command("sh", "-c", fmt.Sprintf("kill -s STOP %d; sleep 0.2; kill -s CONT %[1]d", os.Getpid())).Run()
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
	for verdict, want := range map[string]int{"SKIP: %s/late": 3, "FAIL: %s/late": 1, "SKIP: %s/overlap": 0, "FAIL: %s/overlap": 1} {
		if got := strings.Count(string(output), fmt.Sprintf(verdict, t.Name())); got != want {
			t.Errorf("%q occurs %d times, want %d:\n%s", verdict, got, want, output)
		}
	}
}
