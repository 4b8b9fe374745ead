package release

import (
	"bytes"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/mod/module"
	"golang.org/x/mod/zip"

	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

const modulePath, version = "github.com/distlock/distlock", "v1.0.0"

var withCommand = flag.Bool("command", false, "also install and run cmd/distlock, which compiles every store's client afresh")

func TestLongInstallsFromOutside(t *testing.T) {
	locktest.Slow(t)
	machine := shell{dir: t.TempDir()}
	dependencies := "file://" + machine.run(t, "go", "env", "GOMODCACHE") + "/cache/download"
	// A module cache of its own keeps this made-up version out of the real one.
	modules := t.TempDir()
	machine = machine.with("GOMODCACHE="+modules, "GOFLAGS=-modcacherw", "GOSUMDB=off", "GONOPROXY=none", "GOWORK=off", "GOTOOLCHAIN=local",
		"GIT_CONFIG_GLOBAL="+os.DevNull, "GIT_CONFIG_NOSYSTEM=1", "GIT_ALLOW_PROTOCOL=file")
	repository := tagWorkingTree(t, machine)

	var sums []string
	for source, user := range map[string]shell{
		"zip": machine.with("GOPROXY=file://" + proxyOf(t, repository) + "," + dependencies),
		"git": machine.with("GOPROXY="+dependencies, "GONOPROXY="+modulePath,
			"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://"+repository+".insteadOf", "GIT_CONFIG_VALUE_0=https://"+modulePath),
	} {
		// The dependencies stay for the next source, and so does their compiled code.
		for _, fetched := range []string{modulePath + "@" + version, "cache/download/" + modulePath} {
			locktest.Must(t, os.RemoveAll(filepath.Join(modules, fetched)))
		}
		t.Run(source+"/program", func(t *testing.T) { sums = append(sums, runsTheReadmesProgram(t, user)) })
		t.Run(source+"/command", func(t *testing.T) { runsTheCommand(t, user) })
	}
	if len(sums) == 2 && sums[0] != sums[1] {
		t.Errorf("the two sources give different modules: %q", sums)
	}
}

// runsTheReadmesProgram returns the checksum of the module that it got.
func runsTheReadmesProgram(t *testing.T, user shell) (sum string) {
	user.dir = t.TempDir()
	_, program, _ := strings.Cut(read(t, testserver.Root(), "README.md"), "```go\npackage main")
	program, _, _ = strings.Cut(program, "```")
	// Files need no server, and their client is quick to compile.
	program = regexp.MustCompile(`_ "`+modulePath+`/\w+"`).ReplaceAllString(program, `_ "`+modulePath+`/filelock"`)
	write(t, user.dir, "main.go", "package main"+program)

	user.run(t, "go", "mod", "init", "outside")
	user.run(t, "go", "get", ".")
	locks := t.TempDir()
	if output := user.with("LOCK_URL=file://"+locks).run(t, "go", "run", "."); output == "" || len(locktest.Succeeds(os.ReadDir(locks))(t)) == 0 {
		t.Errorf("the program took no lock, or printed nothing: %q", output)
	}
	if sum = user.run(t, "go", "list", "-m", "-f", "{{.Version}} {{.Sum}}", modulePath); !strings.HasPrefix(sum, version+" h1:") {
		t.Errorf("the program has the module at %q", sum)
	}
	return sum
}

func runsTheCommand(t *testing.T, user shell) {
	if !*withCommand {
		t.Skip("it takes minutes of processor time on a cold build cache: give -command")
	}
	bin := t.TempDir()
	// With -trimpath the build cache serves the next run too, whose module cache is elsewhere.
	user.with("GOBIN="+bin).run(t, "go", "install", "-trimpath", modulePath+"/cmd/distlock@latest")
	output := user.with("DISTLOCK_URL=file://"+t.TempDir()).run(t, filepath.Join(bin, "distlock"), "run", "job", "--", "sh", "-c", `echo "token $DISTLOCK_TOKEN"`)
	if !regexp.MustCompile(`^token [1-9]\d*$`).MatchString(output) {
		t.Errorf("the command printed %q", output)
	}
}

// tagWorkingTree commits the checkout's files, as they are now, to a new repository.
func tagWorkingTree(t *testing.T, git shell) (repository string) {
	git.dir = t.TempDir()
	git.run(t, "git", "init")
	git.run(t, "git", "--work-tree", testserver.Root(), "add", "--all")
	git.run(t, "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "--message", version)
	git.run(t, "git", "tag", version)
	return git.dir
}

// proxyOf returns a directory that serves the repository's tag by the GOPROXY protocol.
func proxyOf(t *testing.T, repository string) (proxy string) {
	var archive bytes.Buffer
	locktest.Must(t, zip.CreateFromVCS(&archive, module.Version{Path: modulePath, Version: version}, repository, version, ""))
	proxy = t.TempDir()
	versions := filepath.Join(proxy, modulePath, "@v")
	locktest.Must(t, os.MkdirAll(versions, 0o700))
	write(t, versions, "list", version+"\n")
	write(t, versions, version+".info", `{"Version":"`+version+`"}`)
	write(t, versions, version+".mod", read(t, testserver.Root(), "go.mod"))
	write(t, versions, version+".zip", archive.String())
	return proxy
}

// A shell is a directory, and variables on top of the test's own.
type shell struct {
	dir string
	env []string
}

func (s shell) with(env ...string) shell { return shell{s.dir, slices.Concat(s.env, env)} }

func (s shell) run(t *testing.T, program string, arguments ...string) string {
	t.Helper()
	command := exec.CommandContext(t.Context(), program, arguments...)
	command.Dir = s.dir
	command.Env = append(command.Environ(), s.env...)
	output, err := command.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", command, err, output)
	}
	return strings.TrimSpace(string(output))
}

func read(t *testing.T, dir, name string) string {
	return string(locktest.Succeeds(os.ReadFile(filepath.Join(dir, name)))(t))
}

func write(t *testing.T, dir, name, text string) {
	locktest.Must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
}
