package testserver

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// A process is a server that runs on this machine.
type process struct {
	description description
	dir         string
	environment []string
	command     *exec.Cmd // nil while it is not running
}

func newProcess(t testing.TB, d description) *process {
	t.Helper()
	if _, err := exec.LookPath(d.installed); err != nil {
		if files, _ := filepath.Glob(d.installed); len(files) == 0 {
			Missing(t, d.product)
		}
	}
	p := &process{description: d, dir: sharedTempDir(t)}
	t.Cleanup(func() { _ = p.Kill() })
	if _, benchmark := t.(*testing.B); d.product == "postgres" && !benchmark {
		library := filepath.Join(p.dir, "setsid.so")
		compile := exec.Command("cc", "-shared", "-fPIC", "-o", library, "-x", "c", "-")
		compile.Stdin = strings.NewReader(stayInSession)
		if output, err := compile.CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, output)
		}
		p.environment = append(os.Environ(), "LD_PRELOAD="+library, "LD_BIND_NOW=1") // once, and not in each backend
	}
	return p
}

// Postgres starts a session for each connection, and Linux gives each session an equal share of the processors.
// A busy Postgres would starve every other test, so its processes get only a process group, which signals need.
const stayInSession = "int setpgid(int, int); int setsid(void) { return setpgid(0, 0); }"

// sharedTempDir is like t.TempDir, but a server's own user can reach it. In a test it is
// in memory, because a slow disk would delay a server's commits past the bounds that tests check.
// A benchmark measures those commits, so its directory is on disk.
func sharedTempDir(t testing.TB) string {
	t.Helper()
	parent := "/dev/shm"
	if _, benchmark := t.(*testing.B); benchmark {
		parent = os.TempDir()
	}
	dir, err := os.MkdirTemp(parent, "distlock-")
	if err == nil {
		t.Cleanup(func() { _ = os.RemoveAll(dir) })
		err = os.Chmod(dir, 0o755)
	}
	if err != nil {
		t.Fatal(err)
	}
	return dir
}

func (p *process) Start() error {
	output, err := os.OpenFile(filepath.Join(p.dir, "output"), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	defer func() { _ = output.Close() }()
	arguments := p.description.command(p.dir)
	command := exec.Command(arguments[0], arguments[1:]...)
	command.Dir, command.Env, command.Stdout, command.Stderr = p.dir, p.environment, output, output
	if err := confine(command, p.description.user); err != nil {
		return err
	}
	if err := command.Start(); err != nil {
		return err
	}
	p.command = command
	return nil
}

func (p *process) Kill() error {
	if p.command == nil {
		return nil
	}
	err := killFamily(p.command)
	p.command = nil
	return err
}

func (p *process) freeze(frozen bool) error { return freezeFamily(p.command.Process.Pid, frozen) }

func (p *process) Log() string {
	output, _ := os.ReadFile(filepath.Join(p.dir, "output"))
	return string(output)
}
