package locktest

import (
	"os/exec"
	"path/filepath"
	"testing"
)

// Releases has the commits of the earlier releases, oldest first.
var Releases = []string{"ece7cb90e6f05903276be8556a0b39ccd1a94186", "854c7f8988b47125c253c3c013d87e8fad1ef5b6"}

// BuildAt builds a program of one file against that commit, or against the tree at root if commit is empty.
func BuildAt(t *testing.T, root, commit, source string) (program string) {
	t.Helper()
	run := func(dir, program string, arguments ...string) {
		command := exec.Command(program, arguments...)
		command.Dir = dir
		if output, err := command.CombinedOutput(); err != nil {
			t.Fatalf("%s: %v\n%s", command, err, output)
		}
	}
	dir := t.TempDir()
	if commit != "" {
		run(root, "git", "archive", "--prefix", "tree/", "--output", filepath.Join(dir, "tree.tar"), commit)
		run(dir, "tar", "-xf", "tree.tar")
		root = filepath.Join(dir, "tree")
	}
	program = filepath.Join(dir, "program")
	run(root, "go", "build", "-race", "-o", program, Succeeds(filepath.Abs(source))(t))
	return program
}
