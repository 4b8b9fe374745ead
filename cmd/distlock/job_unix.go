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
	"syscall"
	"time"
)

// A job is the command's process group. It has one of its own so that all of it
// can be stopped, and so distlock must do for it what a shell does for a job.
type job struct {
	pid      int
	terminal terminal
	// changes has each stop of the command, and then its end.
	changes chan syscall.WaitStatus
	// suspended says that distlock has stopped the group, and then itself.
	suspended bool
}

// supervise runs command until it ends, and stops it if held ends first.
func supervise(held context.Context, command *exec.Cmd, signals chan os.Signal, grace time.Duration) (exit, error) {
	// The parent whose death the command is told of is a thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	guard, dismiss := startGuard()
	defer dismiss()
	j := &job{terminal: openTerminal(), changes: make(chan syscall.WaitStatus)}
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Foreground: j.terminal.isOursAlone(), Ctty: j.terminal.fd}
	dieWithParent(command.SysProcAttr)
	signal.Notify(signals, syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGALRM, syscall.SIGWINCH, syscall.SIGTSTP, syscall.SIGCONT)
	err := command.Start()
	// Nothing may stop the renewals while the command runs. It must not inherit this.
	signal.Ignore(syscall.SIGTTIN, syscall.SIGTTOU)
	if err != nil {
		if command.SysProcAttr.Foreground {
			j.terminal.giveTo(ownGroup())
		}
		return exit{}, err
	}
	j.pid = command.Process.Pid
	fmt.Fprintln(guard, j.pid)
	defer j.terminal.takeFrom(j.pid)
	go j.watch()

	for {
		select {
		case <-held.Done():
			j.stop(grace)
			return exit{code: exitLost}, nil
		case caught := <-signals:
			if caught != syscall.SIGCONT {
				j.signal(caught.(syscall.Signal))
			} else if held.Err() == nil { // which reads the clock
				j.resume()
			}
		case change := <-j.changes:
			switch {
			case change.Stopped():
				j.follow(change.StopSignal())
			case change.Signaled():
				return killedBy(change.Signal()), nil
			default:
				return exit{code: change.ExitStatus()}, nil
			}
		}
	}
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
		if j.changes <- change; !change.Stopped() {
			return
		}
	}
}

// stop ends the whole group. One that is suspended is not woken, since the lock may long be another's.
func (j *job) stop(grace time.Duration) {
	if !j.suspended {
		j.signal(syscall.SIGTERM)
		for deadline := time.Now().Add(grace); time.Now().Before(deadline) && syscall.Kill(-j.pid, 0) == nil; {
			time.Sleep(5 * time.Millisecond)
		}
	}
	j.signal(syscall.SIGKILL)
	for change := range j.changes {
		if !change.Stopped() {
			return
		}
	}
}

// follow acts on a stop of the command.
func (j *job) follow(cause syscall.Signal) {
	wantsTerminal, hasTerminal := cause == syscall.SIGTTIN || cause == syscall.SIGTTOU, j.terminal.belongsTo(j.pid)
	switch {
	case wantsTerminal && j.terminal.belongsTo(ownGroup()):
		j.terminal.giveTo(j.pid)
		j.signal(syscall.SIGCONT)
	case !j.terminal.exists() || cause == syscall.SIGSTOP && !hasTerminal:
		// Whoever stopped it will continue it. It keeps the lock.
	case !underJobControl():
		// Nobody would continue us. If another group has the terminal, the command will stop again.
		time.AfterFunc(50*time.Millisecond, func() { j.signal(syscall.SIGCONT) })
	default:
		// The shell must see its job stop. No member of the group may run on without renewals.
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

// startGuard leaves a shell to kill the group whose number it is told, if distlock
// is killed and so closes the pipe. Without a shell there is still dieWithParent.
func startGuard() (pipe io.Writer, dismiss func()) {
	guard := exec.Command("/bin/sh", "-c", `read -r group || exit; read -r _; kill -s KILL -- "-$group"`)
	guard.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	pipe, err := guard.StdinPipe()
	if err != nil || guard.Start() != nil {
		return io.Discard, func() {}
	}
	return pipe, func() {
		_ = guard.Process.Kill()
		_ = guard.Wait() // it reports the kill
	}
}

// leave dies of a terminal's interrupt instead of reporting it, or a shell would go on with its loop.
func (e exit) leave() {
	if e.signal == syscall.SIGINT && !signal.Ignored(e.signal) && openTerminal().exists() {
		signal.Reset(e.signal)
		_ = syscall.Kill(os.Getpid(), e.signal)
		time.Sleep(time.Second) // another thread may be the one to get it
	}
	os.Exit(e.code)
}
