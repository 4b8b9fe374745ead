package conformance

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/grace"
)

const (
	childFlag = "distlock.child"
	childEnv  = "DISTLOCK_CONFORMANCE_CHILD"
)

// A child process does its task in a flag's function. That runs after every init,
// so the backend is registered, and before any test, so no second server starts.
func init() {
	if encoded := os.Getenv(childEnv); encoded != "" {
		flag.BoolFunc(childFlag, "act as a contender for the conformance suite", func(string) error {
			if err := runTask(encoded); err != nil {
				fmt.Println("error:", err)
				os.Exit(1)
			}
			os.Exit(0)
			return nil
		})
	}
}

// A task is what a child process does. If neither Waiters nor Increments is set,
// the child holds the lock until it is told to unlock.
type task struct {
	URL, Prefix string
	TTL         time.Duration
	Adapter     adapter
	// Waiters is the number of Lockers that wait for the lock forever.
	Waiters int
	// Increments is how many times the child adds a byte to the file Counter under the lock.
	Increments int
	Counter    string
}

func runTask(encoded string) error {
	var p task
	if err := json.Unmarshal([]byte(encoded), &p); err != nil {
		return err
	}
	proceed := make(chan struct{})
	go func() {
		for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
			proceed <- struct{}{}
		}
		os.Exit(1) // the parent is gone
	}()
	ctx := context.Background()
	lockers, roles := make([]contender, max(p.Waiters, 1)), newRoles(p.Adapter)
	for i := range lockers {
		locker, err := distlock.Open(ctx, p.URL, distlock.WithPrefix(p.Prefix), distlock.WithTTL(p.TTL),
			distlock.WithSetting(grace.KnownNew))
		if err != nil {
			return err
		}
		lockers[i] = contender{locker, roles}
	}
	fmt.Println("ready")
	<-proceed

	switch {
	case p.Waiters > 0:
		concurrently(lockers, func(locker contender) { _, _ = locker.Mutex(name).Lock(ctx) })
		return errors.New("the waiters stopped waiting")
	case p.Increments > 0:
		concurrently(make([]struct{}, 2), func(struct{}) {
			for range p.Increments / 2 {
				if err := lockers[0].Do(ctx, name, func(context.Context) error { return incrementFile(p.Counter) }); err != nil {
					fmt.Println("error:", err)
				}
			}
		})
		fmt.Println("done")
		return lockers[0].Close()
	}
	lease, err := lockers[0].Mutex(name).Lock(ctx)
	if err != nil {
		return err
	}
	fmt.Println(lease.Token())
	<-proceed
	fmt.Println(context.Cause(lease.Context()))
	fmt.Println(errors.Is(lease.Unlock(ctx), distlock.ErrLost))
	return lockers[0].Close()
}

// incrementFile reads and then writes, so only the lock keeps the total right.
func incrementFile(path string) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	time.Sleep(time.Millisecond) // gives a second holder time to overlap
	return os.WriteFile(path, append(text, '+'), 0o600)
}

// A child is the parent's handle on another process.
type child struct {
	fixture *fixture
	process *os.Process
	stdin   io.Writer
	lines   chan string
	token   int64 // set if the child holds the lock
}

// spawn returns once the child has opened the store. The child starts its task when proceed is called.
func (f *fixture) spawn(p task) *child {
	f.Helper()
	p.URL, p.Prefix, p.TTL = f.URL, f.prefix, cmp.Or(p.TTL, f.TTL)
	if p.Adapter == plain && (f.roles.adapter != asReader || f.roles.claimReader(nil, name) != nil) {
		p.Adapter = f.roles.adapter
	}
	encoded, err := json.Marshal(p)
	f.must(err)
	self, err := os.Executable()
	f.must(err)
	command := exec.Command(self, "-"+childFlag)
	command.Env = append(os.Environ(), childEnv+"="+string(encoded), "GORACE=atexit_sleep_ms=0 "+os.Getenv("GORACE"))
	command.Stderr = os.Stderr
	stdin, err := command.StdinPipe()
	f.must(err)
	output, err := command.StdoutPipe()
	f.must(err)
	f.must(command.Start())
	f.Cleanup(func() {
		_ = command.Process.Kill()
		_ = command.Wait()
	})
	c := &child{fixture: f, process: command.Process, stdin: stdin, lines: make(chan string, 1024)}
	go func() {
		defer close(c.lines)
		for lines := bufio.NewScanner(output); lines.Scan(); {
			c.lines <- lines.Text()
		}
	}()
	c.expectOutput("ready")
	return c
}

// spawnHolder returns a child that holds the lock. It uses the fixture's adapter if via is plain.
func (f *fixture) spawnHolder(via adapter) *child {
	f.Helper()
	c := f.spawn(task{Adapter: via})
	c.proceed()
	var err error
	c.token, err = strconv.ParseInt(receive(f, "the child takes the lock", c.lines, timeout), 10, 64)
	f.must(err)
	return c
}

func (c *child) proceed() {
	c.fixture.Helper()
	_, err := fmt.Fprintln(c.stdin)
	c.fixture.must(err)
}

func (c *child) expectOutput(want string) {
	c.fixture.Helper()
	if got := receive(c.fixture, "the child prints "+want, c.lines, 2*timeout); got != want {
		c.fixture.Fatalf("the child printed %q, want %q", got, want)
	}
}

func (c *child) kill() { c.fixture.must(c.process.Kill()) }
