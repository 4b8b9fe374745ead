// Package testchild runs a test again in another process, where it plays a part.
package testchild

import (
	"bufio"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/distlock/distlock/internal/testkit/locktest"
)

const partVariable = "DISTLOCK_TEST_PART"

// Part returns what [Start] was given, or nil if this process is not a child.
// A child exits when its parent is gone.
func Part() []string {
	part, isChild := os.LookupEnv(partVariable)
	if !isChild {
		return nil
	}
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(1)
	}()
	return strings.Split(part, "\n")
}

// A Child is another process, which is killed when the test ends.
type Child struct {
	t       *testing.T
	command *exec.Cmd
	lines   chan string
}

// Command prepares t's top-level test to run in a child.
func Command(t *testing.T, part ...string) *exec.Cmd {
	t.Helper()
	test, _, _ := strings.Cut(t.Name(), "/")
	command := exec.Command(locktest.Succeeds(os.Executable())(t), "-test.run", "^"+test+"$")
	command.Env = append(os.Environ(), partVariable+"="+strings.Join(part, "\n"), "GORACE=halt_on_error=1 atexit_sleep_ms=0")
	locktest.Succeeds(command.StdinPipe())(t)
	return command
}

// Start starts that command.
func Start(t *testing.T, part ...string) *Child {
	t.Helper()
	command := Command(t, part...)
	command.Stderr = os.Stderr
	output := locktest.Succeeds(command.StdoutPipe())(t)
	locktest.Must(t, command.Start())
	c := &Child{t, command, make(chan string, 1024)}
	t.Cleanup(c.Kill)
	go func() {
		defer close(c.lines)
		for lines := bufio.NewScanner(output); lines.Scan(); {
			c.lines <- lines.Text()
		}
	}()
	return c
}

// Says waits for the child's next line, which must start with prefix, and returns the rest.
func (c *Child) Says(prefix string) string {
	c.t.Helper()
	select {
	case line := <-c.lines:
		rest, found := strings.CutPrefix(line, prefix)
		if !found {
			c.Kill()
			for more := range c.lines {
				line += "\n" + more
			}
			c.t.Fatalf("the child said %q, want %q", line, prefix)
		}
		return rest
	case <-time.After(2 * locktest.Timeout):
		c.t.Fatalf("the child did not say %q", prefix)
		return ""
	}
}

// Kill crashes the child, and waits until it is gone.
func (c *Child) Kill() {
	_ = c.command.Process.Kill()
	_ = c.command.Wait()
}
