package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/tasks"
)

// heldVariable lists the runs that a command is inside, each as MARK:PID.
const heldVariable = "DISTLOCK_HELD"

// nestedCheckInterval leaves an outer command that has started this run in the background the time to end.
const nestedCheckInterval = time.Second

// heldMark stands for the lock's name. A shell starts a background job with SIGINT ignored. The outer
// command does not wait for such a job, so the job gets another mark, and may wait for the lock.
func heldMark(name string) string {
	return format.Digest(fmt.Sprint(signal.Ignored(os.Interrupt), name))[:16] + ":"
}

func heldEnvironment(name string) string {
	return fmt.Sprintf("%s=%s %s%d", heldVariable, os.Getenv(heldVariable), heldMark(name), os.Getpid())
}

// failIfNested ends the wait if the lock's holder is a run that waits for this one.
func (r *runner) failIfNested(ctx context.Context, fail context.CancelCauseFunc) {
	var outer []int
	for held := range strings.FieldsSeq(os.Getenv(heldVariable)) {
		if pid, err := strconv.Atoi(strings.TrimPrefix(held, heldMark(r.name))); err == nil {
			outer = append(outer, pid)
		}
	}
	for len(outer) > 0 && tasks.Sleep(ctx, nestedCheckInterval) {
		if i := slices.IndexFunc(outer, func(pid int) bool { return r.isHeldBy(ctx, pid) }); i >= 0 {
			fail(exit{code: exitUsage, cause: fmt.Errorf("%q is held by the distlock run that started this one (pid %d), so it would wait for ever: "+
				"locks are not re-entrant; if that run does not wait for this one, unset %s", r.name, outer[i], heldVariable)})
		}
	}
}

func (r *runner) isHeldBy(ctx context.Context, pid int) bool {
	if !r.locker.Guarantees().Inspection {
		process, err := os.FindProcess(pid)
		return err == nil && process.Signal(syscall.Signal(0)) == nil
	}
	line, _ := r.locker.Inspect(ctx, r.name) // the next check may succeed
	host, _ := os.Hostname()
	return slices.ContainsFunc(line.Holders, func(holder distlock.Claimant) bool {
		return holder.PID == pid && holder.Host == host
	})
}
