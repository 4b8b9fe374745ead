//go:build unix

package main

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

// The test binary is the command when a link gives it that name.
func TestMain(m *testing.M) {
	if filepath.Base(os.Args[0]) == "distlock" {
		main()
		os.Exit(0)
	}
	// Under nohup or in the background these are ignored, which every child would inherit.
	for _, s := range []os.Signal{syscall.SIGHUP, syscall.SIGINT} {
		if signal.Ignored(s) {
			signal.Notify(make(chan os.Signal, 1), s)
		}
	}
	m.Run()
}

// A user types shell commands in a directory that is also its home.
type user struct {
	*testing.T
	dir string
	url string
}

// newUser has url in DISTLOCK_URL. Without one the variable is not set.
func newUser(t *testing.T, url string) *user {
	u := &user{t, t.TempDir(), url}
	locktest.Must(t, os.Symlink(locktest.Succeeds(os.Executable())(t), filepath.Join(u.dir, "distlock")))
	return u
}

func newFileUser(t *testing.T) *user { return newUser(t, "file://"+t.TempDir()+"?ttl=6s") }

type buffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *buffer) Write(text []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(text)
}

func (b *buffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

type process struct {
	*exec.Cmd
	t              *testing.T
	stdout, stderr buffer
	// ended is closed once it has ended, and so has all that inherited its output.
	ended chan struct{}
}

func (u *user) prepare(script string) *process {
	p := &process{Cmd: exec.Command("sh", "-c", script), t: u.T, ended: make(chan struct{})}
	p.Dir, p.Stdout, p.Stderr, p.SysProcAttr = u.dir, &p.stdout, &p.stderr, &syscall.SysProcAttr{Setsid: true}
	p.Env = []string{
		"PATH=" + u.dir + ":" + os.Getenv("PATH"), "HOME=" + u.dir, "TERM=dumb", "GORACE=atexit_sleep_ms=0",
	}
	if u.url != "" {
		p.Env = append(p.Env, "DISTLOCK_URL="+u.url)
	}
	return p
}

func (p *process) start() *process {
	p.t.Helper()
	locktest.Must(p.t, p.Start())
	go func() {
		defer close(p.ended)
		_ = p.Wait() // the tests look at the status
	}()
	p.t.Cleanup(func() {
		if p.running() {
			_ = syscall.Kill(-p.Process.Pid, syscall.SIGKILL)
		}
		if p.t.Failed() {
			p.t.Logf("%s\nstdout: %s\nstderr: %s", p.Args[2], &p.stdout, &p.stderr)
		}
	})
	return p
}

// start runs one command, whose pid is that of the process.
func (u *user) start(command string) *process { return u.prepare("exec " + command).start() }

func (p *process) running() bool {
	select {
	case <-p.ended:
		return false
	default:
		return true
	}
}

func (p *process) output() string { return p.stdout.String() + p.stderr.String() }

func (p *process) signal(s syscall.Signal) { locktest.Must(p.t, p.Process.Signal(s)) }

// prints waits for text on standard output.
func (p *process) prints(text string) *process {
	p.t.Helper()
	locktest.Eventually(p.t, "it prints "+text, func() bool { return strings.Contains(p.stdout.String(), text) })
	return p
}

// exits waits for the status, and checks that the output has words and no password.
func (p *process) exits(code int, words ...string) *process {
	p.t.Helper()
	select {
	case <-p.ended:
	case <-locktest.Within(p.t, 2*locktest.Timeout).Done():
		p.t.Fatalf("%s, or something that it started, has not ended", p.Args[2])
	}
	if got := p.ProcessState.ExitCode(); got != code {
		p.t.Fatalf("%s: status %d, want %d", p.Args[2], got, code)
	}
	for _, word := range words {
		if !strings.Contains(p.output(), word) {
			p.t.Errorf("%s: the output lacks %q", p.Args[2], word)
		}
	}
	if strings.Contains(p.output(), locktest.Secret) {
		p.t.Errorf("%s shows the password", p.Args[2])
	}
	return p
}

func (u *user) run(script string, code int, words ...string) *process {
	u.Helper()
	return u.prepare(script).start().exits(code, words...)
}

// gives checks the whole output.
func (u *user) gives(script string, code int, want string) {
	u.Helper()
	if got := u.run(script, code).output(); got != want {
		u.Errorf("%s: got %q, want %q", script, got, want)
	}
}

func decode[T any](p *process) (value T) {
	p.t.Helper()
	locktest.Must(p.t, json.Unmarshal([]byte(p.stdout.String()), &value))
	return value
}

// stuck is a command that says when it runs, and then outlasts any test.
const stuck = ` -- sh -c 'echo inside; sleep 100; :'`

func (u *user) hold(arguments string) *process {
	u.Helper()
	return u.start("distlock run " + arguments + stuck).prints("inside")
}

func (u *user) awaitWaiter(name string) {
	u.Helper()
	locker := locktest.Open(u.T, u.url)
	locktest.Eventually(u.T, "the waiter has queued", func() bool {
		found := locktest.Succeeds(locker.Inspect(u.Context(), name))(u.T)
		// A store may learn late who is behind a claim.
		nameless := slices.ContainsFunc(slices.Concat(found.Holders, found.Waiters), func(c distlock.Claimant) bool { return c.PID == 0 })
		return len(found.Waiters) == 1 && !nameless
	})
}

func TestMistakesAreExplained(t *testing.T) {
	locktest.Slow(t)
	t.Parallel()
	u := newFileUser(t)
	secretURL := "redis://:" + locktest.Secret + "@" + testserver.UnusedAddress(t)
	for _, mistake := range []struct {
		arguments string
		code      int
		says      string
	}{
		{"run", 64, "NAME -- COMMAND"},
		{"run job --", 64, "NAME -- COMMAND"},
		{"run -- touch ran", 64, "NAME -- COMMAND"},
		{"run '' touch ran", 64, "1 to 1024"},
		{"run -w soon job touch ran", 64, "not a duration"},
		{"run -w -1 job touch ran", 64, "negative"},
		{"run -E 256 job touch ran", 64, "out of range"},
		{"run --once-per 60 job touch ran", 64, "no unit"},
		{"run --once-per 0s job touch ran", 64, "a second or more"},
		{"run -s --once-per 1h job touch ran", 64, "cannot go with"},
		{"run --url '' job touch ran", 64, "give a URL"},
		{"run job -c touch ran", 64, "with quotes"},
		{"run -c 'touch ran'", 64, "NAME -- COMMAND"},
		{"run --kill-after -1 job touch ran", 64, "negative"},
		{"run --tz UTC job touch ran", 64, "only to --once-per"},
		{"run --tz Berlin --once-per 1d job touch ran", 64, "Europe/Berlin"},
		{"raise-tokens 1.2e17", 64, "all its digits"},
		{"raise-tokens 9223372036854775807", 66, "cannot count"},
		{"level", 64, "OLD -> NEW"},
		{"level --url 'mem:// -> " + secretURL + "'", 66, "unavailable"},
		{"doctor --url '" + secretURL + " -> " + secretURL + "/1'", 66, " -> redis://127"},
		{"run job no-such-command", 69, "not found"},
		{"show", 64, "show NAME"},
		{"break my job", 64, "quotes"},
		{"ls --url localhost:6379", 66, "scheme"},
		{"run -n --url " + secretURL + " job touch ran", 66, "unavailable"},
		{"doctor --json --url " + secretURL, 66, "unavailable"},
		{"doctor --url redis://:" + locktest.Secret + "/x@127.0.0.1", 66, "percent-encode"},
		{"doctor " + secretURL, 64, "--url"},
		{secretURL + " ls", 64, "--url"},
		{"ls -url=" + secretURL, 64, "--url"},
		{"run job " + secretURL, 69, "--url"},
		{"show " + secretURL, 0, "is free in file://"},
		{"break " + secretURL, 1, "nobody holds"},
		{"help " + secretURL, 64, "--url"},
		{"help run", 0, "--once-per"},
		{"--url " + secretURL + " run job --help", 0, "--once-per"},
	} {
		u.run("distlock "+mistake.arguments, mistake.code, mistake.says)
	}
	u.run("test ! -e ran", 0)
}

func TestTheFlagOverridesTheVariableAndTheDefault(t *testing.T) {
	t.Parallel()
	u := newUser(t, "")
	const home = `export HOME="$PWD/a b#?%@:é"; `
	u.run(home+`distlock run --local job -- distlock ls && find "$HOME" -path '*/distlock/distlock/.distlock-sequence'`, 0, "\njob ", ".distlock-sequence")
	u.run(`distlock run --local job -- env DISTLOCK_URL=file://$PWD/other distlock run -n job true`, 0)
	u.run(`distlock --url file://$PWD/one run job -- env DISTLOCK_URL=file://$PWD/other distlock run -n job --url " FILE://$PWD/one/" true`, 1)
	u.run(`env -u HOME distlock ls`, 66, "DISTLOCK_URL")
	u.run(`distlock run --local job -- env DISTLOCK_URL=mem:// distlock run -n job --local true`, 1)
	u.run(`distlock run --local --url mem:// job true`, 64, "not both")
	u.run(`DISTLOCK_URL= distlock run job touch ran; status=$?; test ! -e ran && exit $status`, 64, "DISTLOCK_URL is empty")
	u.gives(`DISTLOCK_URL= distlock run --url mem:// job true`, 0, "")
}

func TestRunAndRaiseNeedAStore(t *testing.T) {
	t.Parallel()
	u := newUser(t, "")
	for _, command := range []string{"run job -- touch ran", "run --once-per 1h job -c 'touch ran'", "raise-tokens 1000"} {
		u.run("distlock "+command, 64, "DISTLOCK_URL", "--url", "--local")
	}
	u.run("test ! -e ran && test ! -e .cache", 0)
}
