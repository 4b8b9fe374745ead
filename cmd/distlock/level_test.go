//go:build unix

package main

import (
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

func TestRaiseAndLevel(t *testing.T) {
	locktest.Slow(t)
	t.Parallel()
	old, next := "file://"+t.TempDir(), "file://"+t.TempDir()
	u := newUser(t, old+" -> "+next)
	expectAbove := func(url string, above int64) {
		t.Helper()
		output := u.run("distlock run --url "+url+" fresh printenv DISTLOCK_TOKEN", 0).output()
		if token, _ := strconv.ParseInt(strings.TrimSpace(output), 10, 64); token <= above {
			t.Errorf("%s gave the token %s, want more than %d", url, output, above)
		}
	}
	u.run("distlock raise-tokens --url "+old+" 500,000,000,000,000,000", 0, "greater than 500000000000000000")
	expectAbove(old, 5e17)

	u.hold("both")
	for _, url := range []string{old, next} { // on one of the two, the waiter holds the other store
		straggler, waiter := u.hold("--url "+url+" job"), u.start("distlock run job true")
		u.awaitWaiter("job")
		u.run("distlock level", 1, `"job" is held only in `+url, "NOT safe")
		u.run("distlock ls", 0, "both", "job")
		straggler.signal(syscall.SIGTERM)
		straggler.exits(143)
		waiter.exits(0)
	}
	u.run("distlock raise-tokens --json --url "+old+" 550000000000000000", 0, `"550000000000000000"`)
	if report := decode[levelReport](u.run("distlock level --json", 0)); !report.Safe {
		t.Errorf("%+v", report)
	}
	expectAbove(next, 55e16)
}

func TestLevelDoesNotVouchForAStoreThatItCannotList(t *testing.T) {
	t.Parallel()
	unlisted := func() string { return "redis://" + testserver.Redis(t).Address + "?prefix=" }
	old := unlisted()
	for next, unchecked := range map[string]int{unlisted(): 2, "file://" + t.TempDir(): 1} {
		u := newUser(t, old+" -> "+next)
		if output := u.run("distlock level", 66, "are level", old+" cannot be listed", "does not know").output(); strings.Contains(output, "is safe") {
			t.Errorf("it printed %q", output)
		}
		if report := decode[levelReport](u.run("distlock level --json", 66)); report.Safe || len(report.Unchecked) != unchecked {
			t.Errorf("%+v", report)
		}
	}
}
