package interop

import (
	"bufio"
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"slices"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
)

// observation is how long a waiter is watched, to see that it stays out.
const observation = time.Second

type lockFunc = func(context.Context) (*distlock.Lease, error)

// An oldClient waits for its lock, and returns how to release it.
type oldClient func(ctx context.Context) (unlock func() error, err error)

// excludeEachOther passes the lock from the old client to locker, and back.
func excludeEachOther(t *testing.T, old oldClient, locker *distlock.Locker, name string) {
	t.Helper()
	ctx := locktest.Within(t, 3*locktest.Timeout)
	t.Run("OldHoldsFirst", func(t *testing.T) {
		unlock := locktest.Succeeds(old(ctx))(t)
		locktest.Refused(t, locker, name)
		for _, try := range []lockFunc{locker.RWMutex(name).TryRLock, locker.Semaphore(name, 2).TryLock} {
			if _, err := try(ctx); !errors.Is(err, distlock.ErrLocked) && (locker.Guarantees().Permits || !errors.Is(err, errors.ErrUnsupported)) {
				t.Fatalf("a shared claim beside the old client: %v", err)
			}
		}
		if line, err := locker.Inspect(ctx, name); err != nil || len(line.Holders) != 1 || !line.Holders[0].Foreign {
			t.Fatalf("the old client is shown as %+v, %v", line, err)
		}
		waiter := locktest.Start(ctx, locker, name)
		select {
		case got := <-waiter:
			t.Fatalf("while the old client holds: %+v", got)
		case <-time.After(observation):
		}
		locktest.Must(t, unlock())
		locktest.Must(t, locktest.Granted(t, waiter, 2*time.Second).Unlock(ctx))
	})
	// The old client must outwait both the claim that it stands behind and the one that came first.
	for kind, locks := range map[string][]lockFunc{
		"Mutex":   {locker.Mutex(name).Lock},
		"Readers": {locker.RWMutex(name).RLock, locker.RWMutex(name).RLock, locker.RWMutex(name).RLock},
		"Permit":  {locker.Semaphore(name, 2).Lock},
	} {
		if kind == "Permit" && !locker.Guarantees().Permits {
			continue
		}
		t.Run("NewHoldsFirst/"+kind, func(t *testing.T) {
			var leases []*distlock.Lease
			for _, lock := range locks {
				leases = append(leases, locktest.Succeeds(lock(ctx))(t))
			}
			done := make(chan error, 1)
			go func() {
				unlock, err := old(ctx)
				if err == nil {
					err = unlock()
				}
				done <- err
			}()
			for span := 3 * observation; len(leases) > 0; span = observation / 4 { // a Java client has to start first
				if locktest.Lasts(t, leases[0], span); len(done) > 0 {
					t.Fatalf("the old client stopped waiting: %v", <-done)
				}
				locktest.Must(t, leases[0].Unlock(ctx))
				leases = leases[1:]
				slices.Reverse(leases)
			}
			locktest.Must(t, <-done)
			locktest.Cycle(t, locker, name)
		})
	}
}

// program is an old client that prints "held" once it has the lock, and releases it when its input ends.
func program(input string, arguments ...string) oldClient {
	return func(ctx context.Context) (func() error, error) {
		command := exec.CommandContext(ctx, arguments[0], arguments[1:]...)
		command.Env, command.Stderr = append(os.Environ(), "ETCDCTL_API=3"), os.Stderr
		stdin, err := command.StdinPipe()
		if err != nil {
			return nil, err
		}
		stdout, err := command.StdoutPipe()
		if err != nil {
			return nil, err
		}
		if err := command.Start(); err != nil {
			return nil, err
		}
		_, _ = io.WriteString(stdin, input)
		for lines := bufio.NewScanner(stdout); lines.Scan(); {
			if lines.Text() == "held" {
				return func() error { _ = stdin.Close(); return command.Wait() }, nil
			}
		}
		_ = command.Wait()
		return nil, io.ErrUnexpectedEOF
	}
}
