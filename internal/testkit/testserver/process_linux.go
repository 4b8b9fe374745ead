package testserver

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// confine makes a server die with the test, and not run as root if it refuses to.
func confine(command *exec.Cmd, username string) error {
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if username == "" || os.Geteuid() != 0 {
		return nil
	}
	account, err := user.Lookup(username)
	if err != nil {
		return err
	}
	uid, uidErr := strconv.Atoi(account.Uid)
	gid, gidErr := strconv.Atoi(account.Gid)
	command.SysProcAttr.Credential = &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}
	return errors.Join(uidErr, gidErr, os.Chown(command.Dir, uid, gid))
}

// family returns a server and its children. Postgres gives each child a
// process group of its own, so a signal to the group would miss them.
func family(pid int) []int {
	members := []int{pid}
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if child, err := strconv.Atoi(entry.Name()); err == nil {
			if fields := status(child); len(fields) > 1 && fields[1] == strconv.Itoa(pid) {
				members = append(members, child)
			}
		}
	}
	return members
}

// status returns a process's state, its parent and more, or nothing if it is gone.
func status(pid int) []string {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	return strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
}

func signalFamily(pid int, signal syscall.Signal) ([]int, error) {
	// A stopped parent starts and reaps no child, so the list stays true.
	if err := syscall.Kill(pid, syscall.SIGSTOP); err != nil {
		return nil, err
	}
	members := family(pid)
	for i := len(members) - 1; i >= 0; i-- {
		_ = syscall.Kill(members[i], signal)
	}
	return members, nil
}

func freezeFamily(pid int, frozen bool) error {
	signal := syscall.SIGCONT
	if frozen {
		signal = syscall.SIGSTOP
	}
	_, err := signalFamily(pid, signal)
	return err
}

func killFamily(command *exec.Cmd) error {
	members, err := signalFamily(command.Process.Pid, syscall.SIGKILL)
	_ = command.Wait() // it reports the signal
	poll := time.NewTicker(5 * time.Millisecond)
	defer poll.Stop()
	for _, member := range members {
		for fields := status(member); len(fields) > 0 && fields[0] != "Z"; fields = status(member) {
			<-poll.C
		}
	}
	return err
}
