//go:build unix

package main

import (
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"

	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

// A session is a process on a terminal, whose screen is its stdout.
type session struct {
	*process
	keyboard *os.File
	seen     int
}

func (u *user) login(command string) *session {
	keyboard, tty, err := pty.Open()
	locktest.Must(u.T, err)
	defer func() { _ = tty.Close() }()
	u.Cleanup(func() { _ = keyboard.Close() })
	p := u.prepare("stty -echo; exec " + command)
	p.Stdin, p.Stdout, p.Stderr, p.SysProcAttr.Setctty = tty, tty, tty, true
	go func() { _, _ = io.Copy(&p.stdout, keyboard) }()
	return &session{process: p.start(), keyboard: keyboard}
}

const (
	prompt    = "ready> "
	interrupt = "\x03"
	suspend   = "\x1a"
)

func (u *user) shell() *session {
	return u.login("env PS1='" + prompt + "' bash --norc --noediting -i").sees(prompt)
}

func (s *session) types(keys string) *session {
	locktest.Succeeds(io.WriteString(s.keyboard, keys))(s.t)
	return s
}

// sees waits for each text, further down the screen than the last.
func (s *session) sees(texts ...string) *session {
	s.t.Helper()
	for _, text := range texts {
		locktest.Eventually(s.t, "the screen shows "+text, func() bool { return strings.Contains(s.stdout.String()[s.seen:], text) })
		s.seen += strings.Index(s.stdout.String()[s.seen:], text) + len(text)
	}
	return s
}

const asking = `distlock run job -- sh -c 'echo inside; read -r a; echo "got $a"; read -r a; echo "got $a"'`

func TestTerminal(t *testing.T) {
	t.Parallel()
	locktest.Together(t, map[string]func(*testing.T){
		"IsToldWhomItWaitsFor": func(t *testing.T) {
			u := newFileUser(t)
			holder := u.hold("job")
			whom := fmt.Sprintf(`"job", which is held by sh (pid %d on `, holder.Process.Pid)
			s := u.shell().types("distlock run -n job true\n").sees("could not lock "+whom, prompt)
			s.types("distlock run job echo ran\n").sees("waiting for " + whom)
			holder.signal(syscall.SIGTERM)
			s.sees("ran", prompt)
		},
		"SuspendsAndResumesTheCommand": func(t *testing.T) {
			s := newFileUser(t).shell().types(asking + "\n").sees("inside")
			s.types("one\n").sees("got one").types(suspend).sees("Stopped", prompt)
			s.types("distlock run -n job true; echo status $?\n").sees("status 1", prompt)
			s.types("fg\ntwo\n").sees("got two", prompt).types("echo status $?\n").sees("status 0")
		},
		"DoesNotWakeACommandThatLostItsLock": func(t *testing.T) {
			server := testserver.Redis(t)
			u := newUser(t, "redis://"+server.Address+"?ttl=2s")
			s := u.shell().types(`distlock run job -- sh -c 'trap "touch woke" CONT TERM; echo inside; read -r a'` + "\n").sees("inside")
			s.types(suspend).sees("Stopped", prompt)
			u.run("distlock run job true", 0)
			s.types("fg; echo status $?\n").sees("lock lost", "status 75")
			u.run("test ! -e woke", 0)
		},
		"InterruptsAShellsLoop": func(t *testing.T) {
			s := newFileUser(t).shell()
			const loop = `while :; do distlock run job -- sh -c "echo inside; exec sleep 100"; done`
			for _, line := range []string{loop, "bash -c '" + loop + "'"} {
				s.types(line+"\n").sees("inside").types(interrupt).sees(prompt).types("echo status $?\n").sees("status 130", prompt)
			}
		},
		"IsLentWithinAScript": func(t *testing.T) {
			u := newFileUser(t)
			locktest.Must(t, os.WriteFile(u.dir+"/script", []byte(asking+"\nread -r a; echo \"after $a\"\n"), 0o600))
			s := u.shell().types("sh script\n").sees("inside").types("one\n").sees("got one").types(suspend).sees("Stopped", prompt)
			s.types("fg\ntwo\nthree\n").sees("got two", "after three", prompt)
		},
		"StaysWithAPager": func(t *testing.T) {
			u := newFileUser(t)
			// Neither side forks: a shell that gets Ctrl-Z within vfork never stops.
			s := u.shell().types(`distlock run job -- sh -c 'echo inside; exec sleep 100' | ` +
				`sh -c 'read -r a; echo $a; read -r a </dev/tty; echo "got $a"; read -r a'` + "\n")
			s.sees("inside").types("one\n").sees("got one").types(suspend).sees("Stopped", prompt).types("kill %1\n")
			u.run("distlock run job true", 0)
		},
		"IsNotTakenByABackgroundJob": func(t *testing.T) {
			s := newFileUser(t).shell().types("set -b; "+asking+" &\n").sees("inside", "Stopped")
			s.types("fg\none\ntwo\n").sees("got one", "got two", prompt)
		},
		"WithoutAShellCannotBeSuspended": func(t *testing.T) {
			newFileUser(t).login(asking).sees("inside").types("one\n").sees("got one").types(suspend + "two\n").sees("got two").exits(0)
		},
		"IsAskedBeforeABreak": func(t *testing.T) {
			u := newFileUser(t)
			first := u.hold("job")
			s := u.shell().types("distlock break job\n").sees(fmt.Sprint(first.Process.Pid), "[y/N]").types("\n").sees("nothing was broken", prompt)
			s.types("distlock break job\n").sees("[y/N]")
			first.signal(syscall.SIGTERM)
			second := u.hold("job")
			s.types("y\n").sees("has ended meanwhile", prompt)
			s.types("distlock break job\n").sees(fmt.Sprint(second.Process.Pid), "[y/N]").types(" Yes\n").sees("broke the hold")
			second.exits(75)
		},
	})
}
