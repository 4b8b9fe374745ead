//go:build unix

package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"
	_ "time/tzdata"

	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/once"
)

func TestRunPassesOnWhatACommandGetsAndGives(t *testing.T) {
	t.Parallel()
	u := newFileUser(t)
	u.gives(`echo in | distlock run job -- sh -c 'cat; echo error >&2; exit 42'`, 42, "in\nerror\n")
	u.gives(`distlock run job -- sh -c 'kill -s KILL $$'`, 137, "")
	u.gives(`distlock run job -- sh -c 'echo third >&3' 3>&1`, 0, "third\n")
	u.gives(`distlock run job printf '%s|' -n --url -- 'a b' '$x'`, 0, "-n|--url|--|a b|$x|")
	u.gives(`distlock run -- -n -- distlock run -n -E 9 -- -n -- true`, 9, "")
	u.gives(`nohup distlock run job -- sh -c 'kill -s HUP $$ $PPID; echo alive'`, 0, "alive\n")

	var first, reader, second int64
	tokens := u.run(`for mode in -x -s -x; do DISTLOCK_TOKEN=7 distlock run $mode job printenv DISTLOCK_TOKEN; done`, 0).output()
	if _, err := fmt.Sscan(tokens, &first, &reader, &second); err != nil || first <= 7 || reader != 0 || second <= first {
		t.Errorf("the tokens are %q", tokens)
	}
}

func TestCommandIsStartedAsFlockStartsIt(t *testing.T) {
	t.Parallel()
	u := newFileUser(t)
	u.gives(`distlock run job -c 'echo a | tr a b; exit 3'`, 3, "b\n")
	u.gives(`SHELL=echo distlock run -c text job`, 0, "-c text\n")
	u.run(`distlock run --verbose job true`, 0, "getting the lock took", "executing true")
	u.run(`distlock run job -- distlock run --verbose -n job true`, 1, `could not lock "job", which is held by distlock`)
	u.gives(`mkdir sub; cd sub; echo 'echo "$1"' > plain; chmod +x plain; distlock run job ./plain one`, 0, "one\n")
	u.gives(`cd sub; for PATH in .:$PATH :$PATH ""; do ../distlock run job plain two; done`, 0, "two\ntwo\ntwo\n")
	u.gives(`unset PATH; ./distlock run job echo three`, 0, "three\n")
}

func TestNestedRunSaysWhyItCannotHaveTheLock(t *testing.T) {
	locktest.Slow(t)
	t.Parallel()
	u := newFileUser(t)
	u.run(`distlock run x -- distlock run y -- distlock run x -- true`, 64, "not re-entrant")
	u.run(`distlock run -s x -- distlock run x -- true`, 64, "not re-entrant")
	u.gives(`distlock run -s x -- distlock run -s x -- echo shared`, 0, "shared\n")
	u.gives(`distlock run x -c 'distlock run x -- echo later & sleep 1.5; echo first'`, 0, "first\nlater\n")
	newUser(t, "memcached://"+testserver.Memcached(t).Address).run(`distlock run x -- distlock run x -- true`, 64, "not re-entrant")
}

func TestWaitOutlastsAnOutageAtTheStart(t *testing.T) {
	t.Parallel()
	server := testserver.Redis(t)
	server.Kill()
	u := newUser(t, "redis://"+server.Address)
	u.run("distlock run -w 0.5 job true", 66, "unavailable")
	p := u.start("distlock run --verbose -w 60 job echo ran 2>&1").prints("waiting for the store")
	server.Start()
	p.exits(0, "ran")
}

func TestTheManualsCrontabLine(t *testing.T) {
	t.Parallel()
	manual := locktest.Succeeds(os.ReadFile("../../docs/command.md"))(t)
	line := regexp.MustCompile(`(?m)^0 \* \* \* \* +(.*)$`).FindSubmatch(manual)[1]
	script := strings.NewReplacer("/usr/local/bin/distlock", "distlock", "/usr/local/bin/report", "echo ran", "1h", "9999d",
		"redis://locks.internal", "redis://"+testserver.Redis(t).Address).Replace(string(line))
	newUser(t, "").gives(script, 0, "ran\n")
	newUser(t, "").gives(script, 0, "") // another host
}

func TestRunGivesUpAsFlockDoes(t *testing.T) {
	locktest.Slow(t)
	t.Parallel()
	u := newFileUser(t)
	u.hold("job")
	for arguments, code := range map[string]int{
		"-n job": 1, "job --nb": 1, "-sn job": 1, "-w 0 job": 1, "-n -w 1000 job": 1, "-nE0 job": 0, "-w .01 --conflict-exit-code=200 job": 200,
	} {
		u.gives("distlock run "+arguments+" -- echo ran", code, "")
	}
	for _, wait := range []string{"-w 0.5", "--wait '500 MS'"} {
		began := time.Now()
		if u.gives("distlock run "+wait+" job -- echo ran", 1, ""); time.Since(began) < 500*time.Millisecond {
			t.Errorf("%s gave up after %v", wait, time.Since(began))
		}
	}
	u.gives("distlock run -n JOB -- echo ran", 0, "ran\n")
}

func TestReadersOnTheLocalStore(t *testing.T) {
	t.Parallel()
	u := newUser(t, "")
	reader := u.hold("--local -s job")
	u.run("distlock run --local -sn job -- echo ran", 0, "ran\n")
	writer := u.start("distlock run --local job -- echo wrote")
	locktest.Eventually(t, "the writer waits", func() bool { return strings.Contains(u.run("distlock show job", 0).output(), "waits") })
	u.run("distlock run --local -sn job -- echo ran", 1)
	reader.signal(syscall.SIGTERM)
	writer.exits(0, "wrote")
}

func TestSignals(t *testing.T) {
	t.Parallel()
	locktest.Together(t, map[string]func(*testing.T){
		"ReachTheCommandWhichKeepsTheLock": func(t *testing.T) {
			u := newFileUser(t)
			signals := map[string]syscall.Signal{
				"HUP": syscall.SIGHUP, "INT": syscall.SIGINT, "QUIT": syscall.SIGQUIT, "TERM": syscall.SIGTERM,
				"USR1": syscall.SIGUSR1, "USR2": syscall.SIGUSR2, "ALRM": syscall.SIGALRM, "WINCH": syscall.SIGWINCH,
			}
			traps := ""
			for name := range signals {
				traps += fmt.Sprintf(`trap "echo got %s" %[1]s; `, name)
			}
			p := u.prepare(`exec distlock run job -- sh -c '` + traps + `echo inside; until read -r line; do :; done; exit 5'`)
			input := locktest.Succeeds(p.StdinPipe())(t)
			p.start().prints("inside")
			for name, signal := range signals {
				p.signal(signal)
				p.prints("got " + name)
			}
			u.run("distlock run -n job true", 1)
			fmt.Fprintln(input)
			p.exits(5)
		},
		"EndTheWholeGroup": func(t *testing.T) {
			p := newFileUser(t).hold("job")
			p.signal(syscall.SIGTERM)
			p.exits(143)
		},
		"KeepTheLockUntilTheGroupIsEmpty": func(t *testing.T) {
			u := newFileUser(t)
			const child = `trap "echo stopping; cat pipe; touch stopped; exit" TERM; echo inside; while :; do sleep 1; done`
			p := u.prepare(`mkfifo pipe; exec distlock run job -- sh -c 'sh -c "$0"; :' '` + child + `'`).start().prints("inside")
			next := u.start("distlock run job -- ls stopped")
			u.awaitWaiter("job")
			p.signal(syscall.SIGTERM)
			p.prints("stopping")
			u.run("distlock run -w 0.3 job true", 1)
			u.run("echo > pipe", 0)
			p.exits(143)
			next.exits(0)
		},
		"AreFollowedByKillIfAsked": func(t *testing.T) {
			for _, script := range []string{`trap "" TERM; echo inside; sleep 100; :`, `(trap "" TERM; echo inside; sleep 100); :`} {
				p := newFileUser(t).start(`distlock run --kill-after 0.2 job -c '` + script + `'`).prints("inside")
				p.signal(syscall.SIGTERM)
				p.exits(map[byte]int{'t': 137, '(': 143}[script[0]])
			}
		},
		"EndAWait": func(t *testing.T) {
			u := newFileUser(t)
			u.hold("job")
			p := u.start("distlock run job -- echo ran")
			u.awaitWaiter("job")
			p.signal(syscall.SIGTERM)
			if p.exits(143).output() != "" {
				t.Error("there is output")
			}
		},
		"KillTakesTheGroupAlong": func(t *testing.T) {
			u := newFileUser(t)
			p := u.hold("job")
			u.run("distlock run -n job true", 1)
			p.signal(syscall.SIGKILL)
			p.exits(-1)
			u.run("distlock run -n job true", 0)
		},
	})
}

func TestLoss(t *testing.T) {
	locktest.Slow(t)
	t.Parallel()
	locktest.Together(t, map[string]func(*testing.T){
		"AsksTheGroupToStopAndThenKillsIt": func(t *testing.T) {
			u := newUser(t, "file://"+t.TempDir()+"?ttl=10s")
			p := u.start(`distlock run job -- sh -c 'trap "echo asked; exit 0" TERM; (trap "" TERM; echo inside; sleep 100; :) & wait'`).prints("inside")
			u.run("distlock break job", 0)
			p.exits(75, "asked", "lock lost")
		},
		"ThatIsFoundOnlyAtTheEndIsReported": func(t *testing.T) {
			newUser(t, "").run("distlock run --local job -- distlock break job", 75, "broke", "lock lost")
		},
		"OfTheServerStopsTheCommand": func(t *testing.T) {
			server := testserver.Redis(t)
			p := newUser(t, "redis://"+server.Address+"?ttl=2s").hold("job")
			server.Kill()
			p.exits(75, "could not be renewed")
		},
	})
}

func TestOncePerRunsAgainOnlyAfterAFailureOrInTheNextPeriod(t *testing.T) {
	t.Parallel()
	u := newFileUser(t)
	u.gives(`distlock run --once-per 9999d job -- sh -c 'echo failed; exit 3'`, 3, "failed\n")
	u.run(`distlock run --once-per 9999d job -- distlock ls`, 0, "\njob ")
	u.gives(`distlock run --once-per '9999 Days' job -- echo again`, 0, "")
	u.gives(`distlock run --once-per 9999d other -- echo other`, 0, "other\n")
	// Like an hourly crontab, this starts again less than a period after the last run has ended.
	u.gives(`distlock run --once-per 1s job -- sleep 1; distlock run --once-per 1s job -- echo next`, 0, "next\n")

	key := periodKey("job", 9999*24*time.Hour, time.Now(), time.UTC)
	kept, err := once.Do(t.Context(), locktest.Open(t, u.url), key, time.Second, func(context.Context) ([]byte, error) {
		return nil, errors.New("nothing is kept")
	})
	if host, _ := os.Hostname(); err != nil || string(kept) != host {
		t.Errorf("the result is %q, %v", kept, err)
	}
}

func TestPeriodKeyFormat(t *testing.T) {
	noon := time.Date(2026, time.March, 4, 12, 0, 0, 0, time.UTC) // a Wednesday
	for _, c := range []struct {
		period time.Duration
		now    time.Time
		want   string
	}{
		{time.Hour, noon, "3600000:1772625600000"},
		{time.Hour, noon.Add(time.Hour - 1).In(time.FixedZone("", 19800)), "3600000:1772625600000"},
		{time.Hour, noon.Add(time.Hour), "3600000:1772629200000"},
		{24 * time.Hour, noon, "86400000:1772582400000"},
		{7 * 24 * time.Hour, noon, "604800000:1772409600000"},
	} {
		if got, want := periodKey("job", c.period, c.now, time.UTC), fmt.Sprintf("distlock-run:%x:%s", sha256.Sum256([]byte("job")), c.want); got != want {
			t.Errorf("%v at %v: got %s, want %s", c.period, c.now, got, want)
		}
	}
}

func TestPeriodsFollowTheZoneThroughSummerTime(t *testing.T) {
	berlin := locktest.Succeeds(time.LoadLocation("Europe/Berlin"))(t)
	key := func(period time.Duration, at time.Time) string { return periodKey("job", period, at, berlin) }
	daily, hourly := map[string]bool{}, map[string]bool{}
	for day := range 365 {
		at := time.Date(2026, time.January, 1+day, 1, 0, 0, 0, berlin)
		if daily[key(24*time.Hour, at)] = true; key(24*time.Hour, at) != key(24*time.Hour, time.Date(2026, time.January, 1+day, 23, 59, 0, 0, berlin)) {
			t.Errorf("%v has two periods", at)
		}
	}
	for hour := range 365 * 24 {
		hourly[key(time.Hour, time.Date(2026, time.January, 1, hour, 0, 0, 0, time.UTC))] = true
	}
	if len(daily) != 365 || len(hourly) != 365*24 {
		t.Errorf("a year has %d days and %d hours", len(daily), len(hourly))
	}
	u := newFileUser(t)
	u.gives(`for zone in Europe/Berlin ' Europe/Berlin'; do distlock run --once-per 9999d --timezone "$zone" job echo ran; done`, 0, "ran\n")
}
