//go:build unix

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"slices"
	"syscall"
	"time"
)

// groupPoll is how often a group that is ending is checked.
const groupPoll = 5 * time.Millisecond

// A job is the command's process group. The command gets its own group so that it can be
// stopped together with its children. In return, distlock has to do the job control that a
// shell would do.
type job struct {
	pid      int
	terminal terminal
	// changes receives the command's status each time it is stopped, and finally when it ends.
	changes chan syscall.WaitStatus
	// suspended is set while distlock has stopped both the group and itself.
	suspended bool
}

// supervise runs command until it ends, and stops it if held ends first.
//
// If a signal ends the command, its children may still be cleaning up. supervise then returns only
// once the group is empty.
func supervise(held context.Context, command *exec.Cmd, signals chan os.Signal, grace, killAfter time.Duration) (exit, error) {
	// Linux sends the parent-death signal when the thread that started the command exits, so keep that thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	killer, stopKiller := startKiller()
	defer stopKiller()
	j := &job{terminal: openTerminal(), changes: make(chan syscall.WaitStatus)}
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Foreground: j.terminal.isOursAlone(), Ctty: j.terminal.fd}
	dieWithParent(command.SysProcAttr)
	signal.Notify(signals, syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGALRM, syscall.SIGWINCH, syscall.SIGTSTP,
		syscall.SIGCONT)
	process, err := startLikeExecvp(command)
	// The terminal must not stop the renewals. Ignore its signals only now, so the command does
	// not inherit that.
	signal.Ignore(syscall.SIGTTIN, syscall.SIGTTOU)
	if err != nil {
		if command.SysProcAttr.Foreground {
			j.terminal.giveTo(ownGroup())
		}
		return exit{}, err
	}
	j.pid = process.Pid
	fmt.Fprintln(killer, j.pid)
	defer j.terminal.takeFrom(j.pid)
	go j.watch()

	var (
		end         exit
		sent        = map[os.Signal]bool{}
		changes     = j.changes
		kill, drain <-chan time.Time
	)
	for {
		select {
		case <-held.Done():
			j.stop(grace)
			return exit{code: exitLost}, nil
		case caught := <-signals:
			sent[caught] = true
			if kill == nil && slices.Contains(endingSignals, caught) {
				adoptOrphans()
				kill = time.After(killAfter)
			}
			if caught != syscall.SIGCONT {
				j.signal(caught.(syscall.Signal))
			} else if held.Err() == nil { // Err reads the clock, so it sees a lease that expired during the stop
				j.resume()
			}
		case <-kill:
			j.signal(syscall.SIGKILL)
		case change := <-changes:
			end = exit{code: change.ExitStatus()}
			if change.Stopped() {
				j.handleStop(change.StopSignal())
				continue
			} else if change.Signaled() {
				end = killedBy(change.Signal())
			}
			ctrlC := end.signal == syscall.SIGINT && j.terminal.belongsTo(j.pid) // the terminal sent it to the group itself
			if kill == nil && !sent[end.signal] && !ctrlC {
				return end, nil
			} else if kill == nil {
				kill = time.After(killAfter)
			}
			changes, drain = nil, time.Tick(groupPoll)
		case <-drain:
			if j.isEmpty() {
				return end, nil
			}
		}
	}
}

// isEmpty reports whether every process of the group has ended. The command itself must have been waited for.
func (j *job) isEmpty() bool {
	for pid := 1; pid > 0; {
		pid, _ = syscall.Wait4(-j.pid, nil, syscall.WNOHANG, nil) // a zombie would count as a member
	}
	return errors.Is(syscall.Kill(-j.pid, 0), syscall.ESRCH)
}

func (j *job) signal(s syscall.Signal) { _ = syscall.Kill(-j.pid, s) } // it may have ended

func (j *job) watch() {
	defer close(j.changes)
	for {
		var change syscall.WaitStatus
		if _, err := syscall.Wait4(j.pid, &change, syscall.WUNTRACED, nil); errors.Is(err, syscall.EINTR) {
			continue
		} else if err != nil {
			panic(err) // it is our child, and nobody else waits for it
		}
		j.changes <- change
		if !change.Stopped() {
			return
		}
	}
}

// stop terminates the whole group. A suspended group is killed without being resumed, since
// another process may have had the lock for a long time.
func (j *job) stop(grace time.Duration) {
	if !j.suspended {
		j.signal(syscall.SIGTERM)
		for deadline := time.Now().Add(grace); time.Now().Before(deadline) && syscall.Kill(-j.pid, 0) == nil; {
			time.Sleep(groupPoll)
		}
	}
	j.signal(syscall.SIGKILL)
	for change := range j.changes {
		if !change.Stopped() {
			return
		}
	}
}

// handleStop reacts when the command has been stopped by a signal.
func (j *job) handleStop(cause syscall.Signal) {
	wantsTerminal, hasTerminal := cause == syscall.SIGTTIN || cause == syscall.SIGTTOU, j.terminal.belongsTo(j.pid)
	switch {
	case wantsTerminal && j.terminal.belongsTo(ownGroup()):
		j.terminal.giveTo(j.pid)
		j.signal(syscall.SIGCONT)
	case !j.terminal.exists() || cause == syscall.SIGSTOP && !hasTerminal:
		// Whoever stopped the command will continue it. The lock is kept meanwhile.
	case !underJobControl():
		// No shell would resume distlock, so resume the command. It stops again if it still lacks the terminal.
		time.AfterFunc(50*time.Millisecond, func() { j.signal(syscall.SIGCONT) })
	default:
		// Stop distlock too, so that the shell sees its job stop. First stop the whole group, since
		// the lock is no longer renewed.
		j.suspended = true
		j.signal(syscall.SIGSTOP)
		stopping := os.Getpid()
		if wantsTerminal || hasTerminal {
			stopping = -ownGroup() // the terminal told only the command's group
		}
		_ = syscall.Kill(stopping, syscall.SIGSTOP)
	}
}

func (j *job) resume() {
	if j.suspended && j.terminal.isOursAlone() {
		j.terminal.giveTo(j.pid)
	}
	j.suspended = false
	j.signal(syscall.SIGCONT)
}

// startKiller starts a shell that reads a process group's id from the pipe, and kills that
// group if the pipe closes because distlock was killed. If there is no shell, only
// dieWithParent applies.
func startKiller() (pipe io.Writer, stopKiller func()) {
	killer := exec.Command("/bin/sh", "-c", `read -r group || exit; read -r _; kill -s KILL -- "-$group"`)
	killer.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	pipe, err := killer.StdinPipe()
	if err != nil || killer.Start() != nil {
		return io.Discard, func() {}
	}
	return pipe, func() {
		_ = killer.Process.Kill()
		_ = killer.Wait() // it reports the kill
	}
}

// terminate ends the process. After Ctrl-C it dies of SIGINT instead of exiting with a code,
// because otherwise a shell would continue the loop that runs distlock.
func (e exit) terminate() {
	if e.signal == syscall.SIGINT && !signal.Ignored(e.signal) && openTerminal().exists() {
		signal.Reset(e.signal)
		_ = syscall.Kill(os.Getpid(), e.signal)
		time.Sleep(time.Second) // the signal may be delivered to another thread
	}
	os.Exit(e.code)
}
