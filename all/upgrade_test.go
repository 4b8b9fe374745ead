package all_test

import (
	"bufio"
	"context"
	"fmt"
	"os/exec"
	"testing"
	"time"

	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/once"
)

// The current release adds a marker, and on etcd and ZooKeeper raises tokens, while the last one is running.
func TestLongUpgrade(t *testing.T) {
	var programs []string
	for _, commit := range []string{locktest.Releases[0], locktest.Releases[1], ""} {
		programs = append(programs, locktest.BuildAt(t, testserver.Root(), commit, "../internal/testkit/locktest/testdata/contender.go"))
	}
	for _, name := range []string{"redis", "etcd", "zookeeper"} {
		t.Run(name, func(t *testing.T) {
			url := harness.Stores()[name](t).URL
			t.Run("AfterTheFirstRelease", func(t *testing.T) { opensWhatItStored(t, programs[0], url+"prefix=first") })
			t.Run("BesideTheLastRelease", func(t *testing.T) { locktest.ContendAcrossReleases(t, programs[1:], url, 3) })
		})
	}
}

func opensWhatItStored(t *testing.T, contender, url string) {
	command := exec.CommandContext(t.Context(), contender, url, "1", "earlier")
	input, lines := locktest.Succeeds(command.StdinPipe())(t), bufio.NewScanner(locktest.Succeeds(command.StdoutPipe())(t))
	locktest.Must(t, command.Start())
	var kind, token, highest int64
	for lines.Scan() {
		_ = input.Close() // one hold is enough
		locktest.Succeeds(fmt.Sscan(lines.Text(), &kind, &token))(t)
		highest = max(highest, token)
	}
	locktest.Must(t, command.Wait())
	locker := locktest.OpenUnaware(t, url)
	kept := locktest.Succeeds(once.Do(t.Context(), locker, "result", time.Hour, func(context.Context) ([]byte, error) { return nil, nil }))(t)
	if next := locktest.Cycle(t, locker, "job"); string(kept) != "earlier" || highest == 0 || next <= highest {
		t.Errorf("the result is %q, and token %d came after %d", kept, next, highest)
	}
}
