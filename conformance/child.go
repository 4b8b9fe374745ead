package conformance

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"sync"
	"time"

	"github.com/distlock/distlock"
)

const (
	childFlag = "distlock.child"
	childEnv  = "DISTLOCK_CONFORMANCE_CHILD"
)

// A flag's function runs after every package's init, so the backend is
// registered, and before any test, so no second store is started.
func init() {
	if encoded := os.Getenv(childEnv); encoded != "" {
		flag.BoolFunc(childFlag, "act as a contender for the conformance suite", func(string) error {
			if err := playPart(encoded); err != nil {
				fmt.Println("error:", err)
				os.Exit(1)
			}
			os.Exit(0)
			return nil
		})
	}
}

// A part is what a child process does.
type part struct {
	URL, Prefix string
	TTL         time.Duration
	Adapter     adapter
	// Waiters makes that many Lockers queue for ever.
	Waiters int
	// Increments adds that much to the file Counter, one at a time under the lock.
	Increments int
	Counter    string
	// With neither, the child holds the lock until it is told to unlock.
}

func playPart(encoded string) error {
	var p part
	if err := json.Unmarshal([]byte(encoded), &p); err != nil {
		return err
	}
	orders := make(chan struct{})
	go func() {
		for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
			orders <- struct{}{}
		}
		os.Exit(1) // the parent is gone
	}()
	ctx := context.Background()
	lockers, cast := make([]contender, max(p.Waiters, 1)), newCast(p.Adapter)
	for i := range lockers {
		locker, err := distlock.Open(ctx, p.URL, distlock.WithPrefix(p.Prefix), distlock.WithTTL(p.TTL))
		if err != nil {
			return err
		}
		lockers[i] = contender{locker, cast}
	}
	fmt.Println("ready")
	<-orders

	switch {
	case p.Waiters > 0:
		together(lockers, func(locker contender) { _, _ = locker.Mutex(name).Lock(ctx) })
		return errors.New("the waiters stopped waiting")
	case p.Increments > 0:
		if err := incrementFile(ctx, lockers[0], p.Counter, p.Increments); err != nil {
			return err
		}
		fmt.Println("done")
		return lockers[0].Close()
	}
	lease, err := lockers[0].Mutex(name).Lock(ctx)
	if err != nil {
		return err
	}
	fmt.Println(lease.Token())
	<-orders
	fmt.Println(context.Cause(lease.Context()))
	fmt.Println(errors.Is(lease.Unlock(ctx), distlock.ErrLost))
	return lockers[0].Close()
}

// incrementFile reads and then writes, so only the lock keeps the total right.
func incrementFile(ctx context.Context, locker contender, path string, times int) error {
	var (
		mu       sync.Mutex
		failures error
	)
	const goroutines = 2
	together(make([]struct{}, goroutines), func(struct{}) {
		for range times / goroutines {
			err := locker.Do(ctx, name, func(context.Context) error {
				text, err := os.ReadFile(path)
				if err != nil {
					return err
				}
				count, err := strconv.Atoi(string(text))
				if err != nil {
					return fmt.Errorf("read the counter while another wrote it: %w", err)
				}
				time.Sleep(time.Millisecond) // work, which leaves room for an intruder
				return os.WriteFile(path, []byte(strconv.Itoa(count+1)), 0o600)
			})
			mu.Lock()
			failures = errors.Join(failures, err)
			mu.Unlock()
		}
	})
	return failures
}

// A child is the parent's handle on another process.
type child struct {
	scene   *scene
	process *os.Process
	orders  io.Writer
	lines   chan string
	token   int64 // of a holder
}

// spawn returns once the child has opened the store. It starts on its part at proceed.
func (s *scene) spawn(p part) *child {
	s.Helper()
	p.URL, p.Prefix, p.TTL = s.URL, s.prefix, s.TTL
	if p.Adapter == plain && (s.cast.adapter != asReader || s.cast.reads(nil, name) != nil) {
		p.Adapter = s.cast.adapter
	}
	encoded, err := json.Marshal(p)
	s.must(err)
	self, err := os.Executable()
	s.must(err)
	command := exec.Command(self, "-"+childFlag)
	command.Env = append(os.Environ(), childEnv+"="+string(encoded))
	command.Stderr = os.Stderr
	orders, err := command.StdinPipe()
	s.must(err)
	output, err := command.StdoutPipe()
	s.must(err)
	s.must(command.Start())
	s.Cleanup(func() {
		_ = command.Process.Kill()
		_ = command.Wait()
	})
	c := &child{scene: s, process: command.Process, orders: orders, lines: make(chan string, 1024)}
	go func() {
		defer close(c.lines)
		for lines := bufio.NewScanner(output); lines.Scan(); {
			c.lines <- lines.Text()
		}
	}()
	c.says("ready")
	return c
}

// spawnHolder returns a child that holds the lock, and its token.
func (s *scene) spawnHolder() (*child, int64) {
	s.Helper()
	c := s.spawnHolderAs(plain)
	return c, c.token
}

// spawnHolderAs uses the scene's own adapter if it is given none.
func (s *scene) spawnHolderAs(through adapter) *child {
	s.Helper()
	c := s.spawn(part{Adapter: through})
	c.proceed()
	var err error
	c.token, err = strconv.ParseInt(receive(s, "the child takes the lock", c.lines, patience), 10, 64)
	s.must(err)
	return c
}

func (c *child) proceed() {
	c.scene.Helper()
	_, err := fmt.Fprintln(c.orders)
	c.scene.must(err)
}

func (c *child) says(want string) {
	c.scene.Helper()
	if got := receive(c.scene, "the child says "+want, c.lines, 2*patience); got != want {
		c.scene.Fatalf("the child said %q, want %q", got, want)
	}
}

func (c *child) kill() { c.scene.must(c.process.Kill()) }
