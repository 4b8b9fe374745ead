package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/distlock/distlock/internal/locktest"
)

func TestCommandDiesWithDistlockEvenWithoutTheGuard(t *testing.T) {
	t.Parallel()
	p := newFileUser(t).start(`distlock run job -- sh -c 'echo "$$ inside"; exec sleep 100'`).prints("inside")
	var command, guard int
	locktest.Succeeds(fmt.Sscan(p.stdout.String(), &command))(t)
	locktest.Eventually(t, "the guard is found", func() bool {
		for _, status := range locktest.Succeeds(filepath.Glob("/proc/[0-9]*/status"))(t) {
			text, _ := os.ReadFile(status) // it may have ended
			if strings.Contains(string(text), fmt.Sprintf("\nPPid:\t%d\n", p.Process.Pid)) && status != fmt.Sprintf("/proc/%d/status", command) {
				locktest.Succeeds(fmt.Sscanf(status, "/proc/%d/", &guard))(t)
			}
		}
		return guard != 0
	})
	locktest.Must(t, syscall.Kill(guard, syscall.SIGKILL))
	p.signal(syscall.SIGKILL)
	p.exits(-1)
}
