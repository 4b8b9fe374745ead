package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/tasks"
)

const (
	tokenVariable = "DISTLOCK_TOKEN"
	// announceAfter is how long run waits for the lock before it says so on a terminal.
	announceAfter = 200 * time.Millisecond
	// maxGrace bounds the time that a command has to stop, whatever the TTL.
	maxGrace = 5 * time.Second
)

// A runner is one call of run.
type runner struct {
	runFlags
	name   string
	argv   []string
	began  time.Time
	locker *distlock.Locker
}

func newRun(target *store) *cobra.Command {
	r := &runner{began: time.Now()}
	command := &cobra.Command{
		Use:   "run [flags] NAME -- COMMAND [ARGUMENT...]",
		Short: "Run a command under a lock, like flock(1)",
		Long: `Run a command under a lock, like flock(1), and exit with its status.

The command finds the fencing token in $` + tokenVariable + `. If the lock is lost,
the command's process group is stopped and the status is 75.`,
		Example: `  distlock run -w 30 migrate -- ./migrate up
  distlock run --once-per 1h report -- ./report.sh`,
	}
	r.declare(command.Flags())
	command.RunE = func(command *cobra.Command, args []string) (err error) {
		if r.name, r.argv, err = r.parse(command.Flags(), args); err != nil {
			return err
		}
		if err := target.choose(); err != nil {
			return err
		}
		ctx, signals := catchSignals(command.Context())
		if err = r.open(ctx, target); err == nil {
			defer func() { _ = r.locker.Close() }() // a lock that it cannot release ends with this process, or expires
			err = r.run(ctx, signals)
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		return err
	}
	return command
}

// open leaves the rest of an outage to the wait for the lock, if -w has time left.
func (r *runner) open(ctx context.Context, target *store) (err error) {
	// The arguments stay out of the label, since they may have secrets.
	label := distlock.WithOwner(fmt.Sprintf("%.60s", filepath.Base(r.argv[0])))
	r.locker, err = target.open(ctx, label)
	spent := time.Since(r.began)
	if errors.Is(err, distlock.ErrUnavailable) && !r.nonblock && r.wait != nil && *r.wait > spent {
		*r.wait -= spent
		r.report("waiting for the store: %v", errors.Unwrap(err))
		r.locker, err = target.open(ctx, label, distlock.WithLazyConnect())
	}
	if err != nil {
		return failure(err)
	}
	return nil
}

func (r *runner) talks() bool { return r.verbose || isTerminal(os.Stderr) }

// report prints what only --verbose asks for.
func (r *runner) report(format string, args ...any) {
	if r.verbose {
		say(format, args...)
	}
}

func (r *runner) run(ctx context.Context, signals *signals) error {
	if r.period > 0 && r.locker.Guarantees().ResultBytes == 0 {
		return failure(errors.New("--once-per needs a store that keeps results, and this one does not"))
	}
	lease, err := r.lock(ctx)
	if errors.Is(err, distlock.ErrLocked) {
		if r.talks() {
			say("could not lock %s", r.reasonForWaiting(ctx))
		}
		return exit{code: int(r.conflictCode)}
	} else if nested, ok := errors.AsType[exit](err); ok {
		return nested
	} else if err != nil {
		return failure(err)
	}
	r.report("getting the lock took %v", time.Since(r.began).Round(time.Millisecond))
	execute := func() error { return r.execute(lease, signals) }
	if r.period > 0 {
		err = r.oncePerPeriod(ctx, lease, execute)
	} else {
		err = execute()
	}
	// Other errors from Unlock do not mean that the command failed, and the lock will expire.
	if lost := lease.Unlock(context.WithoutCancel(ctx)); errors.Is(lost, distlock.ErrLost) {
		return exit{code: exitLost, cause: fmt.Errorf("the lock did not last until the command ended: %w", errors.Unwrap(lost))}
	}
	return err
}

func (r *runner) lock(ctx context.Context) (*distlock.Lease, error) {
	if r.talks() && !r.nonblock {
		defer r.announceWait(ctx)()
	}
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	if r.wait == nil {
		go r.failIfNested(ctx, fail)
	}
	mutex := r.locker.RWMutex(r.name, r.lockOptions()...)
	if r.shared {
		return mutex.RLock(ctx)
	}
	return mutex.Lock(ctx)
}

// announceWait prints the reason for waiting after announceAfter. It prints nothing once stop
// has returned.
func (r *runner) announceWait(ctx context.Context) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	done := make(chan struct{})
	go func() {
		defer close(done)
		if tasks.Sleep(ctx, announceAfter) {
			if reason := r.reasonForWaiting(ctx); ctx.Err() == nil {
				say("waiting for %s", reason)
			}
		}
	}()
	return func() { cancel(); <-done }
}

// reasonForWaiting names the lock, and its holder if the store reports one.
func (r *runner) reasonForWaiting(ctx context.Context) string {
	if found, _ := r.locker.Inspect(ctx, r.name); len(found.Holders) > 0 {
		return fmt.Sprintf("%q, which is held by %s", r.name, describe(found.Holders))
	}
	return strconv.Quote(r.name)
}

// execute returns nil if the command succeeded.
func (r *runner) execute(lease *distlock.Lease, signals *signals) error {
	forwarded, err := signals.divert()
	if err != nil {
		return err
	} else if lease.Context().Err() != nil {
		return failure(context.Cause(lease.Context()))
	}
	command := exec.Command(r.argv[0], r.argv[1:]...)
	command.Stdin, command.Stdout, command.Stderr = os.Stdin, os.Stdout, os.Stderr
	command.Env = append(os.Environ(), fmt.Sprintf("%s=%d", tokenVariable, lease.Token()), heldEnvironment(r.name))
	// A holder that cannot renew is told a tenth of the TTL before the lock expires. The command
	// gets half of that.
	grace := min(r.locker.Driver().Info().TTL/20, maxGrace, r.killAfter)
	r.report("executing %s", quoteIfNeeded(withoutURL(r.argv[0])))
	end, err := supervise(lease.Context(), command, forwarded, grace, r.killAfter)
	if err != nil {
		return exit{code: exitCannotRun, cause: fmt.Errorf("cannot run the command: %s", withoutURL(err.Error()))}
	} else if end.code != 0 {
		return end
	}
	return nil
}
