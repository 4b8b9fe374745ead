package all_test

import (
	"cmp"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

// buildOutside builds source in a module of its own, with no network.
func buildOutside(t *testing.T, source string) (program string) {
	t.Helper()
	locktest.Slow(t)
	build := testserver.GoOutside(t, map[string]string{"main.go": source}, "build", "-race", "-o", "program", ".")
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	return filepath.Join(build.Dir, "program")
}

func read(t *testing.T, path string) string {
	t.Helper()
	return string(locktest.Succeeds(os.ReadFile(path))(t))
}

// filesEndingIn maps the paths of the repository's files to their text.
func filesEndingIn(t *testing.T, suffix string) map[string]string {
	files := map[string]string{}
	locktest.Must(t, filepath.WalkDir(testserver.Root(), func(path string, _ fs.DirEntry, err error) error {
		if strings.HasSuffix(path, suffix) {
			files[path] = read(t, path)
		}
		return err
	}))
	return files
}

// Go in the docs is either a program, which runs here, or part of a test, which runs there.
// The tests of package cas run the package redisstore.
func TestCodeInDocsRuns(t *testing.T) {
	t.Parallel()
	squeeze := func(code string) string { return strings.Join(strings.Fields(code), " ") }
	var tests strings.Builder
	for _, text := range filesEndingIn(t, "_test.go") {
		tests.WriteString(squeeze(text))
	}
	programs := 0
	for path, text := range filesEndingIn(t, ".md") {
		for _, block := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(text, -1) {
			if code := block[1]; strings.HasPrefix(code, "package main") {
				programs++
				program := exec.Command(buildOutside(t, code))
				program.Env = append(os.Environ(), "LOCK_URL=redis://"+testserver.Redis(t).Address)
				if output, err := program.CombinedOutput(); err != nil || len(output) == 0 {
					t.Errorf("%s: %v: %s", path, err, output)
				}
			} else if !strings.HasPrefix(code, "package redisstore") && !strings.Contains(tests.String(), squeeze(code)) {
				t.Errorf("%s has code that no test has:\n%s", path, code)
			}
		}
	}
	if programs == 0 {
		t.Error("the README's program was not found")
	}
}

// anchors returns the fragments by which a link can name the headings of a page.
func anchors(page string) (fragments []string) {
	for _, heading := range regexp.MustCompile(`(?m)^#+ (.*)$`).FindAllStringSubmatch(strings.ToLower(page), -1) {
		words := regexp.MustCompile(`[^\w -]`).ReplaceAllString(heading[1], "")
		fragments = append(fragments, strings.ReplaceAll(words, " ", "-"))
	}
	return fragments
}

func TestDocsThatAreNamedExist(t *testing.T) {
	pages := filesEndingIn(t, ".md")
	for path, text := range pages {
		text = regexp.MustCompile("(?s)```.*?```").ReplaceAllString(text, "")
		for _, link := range regexp.MustCompile(`\]\(([^):#]*)#?([^):]*)\)`).FindAllStringSubmatch(text, -1) {
			target := filepath.Join(filepath.Dir(path), cmp.Or(link[1], filepath.Base(path)))
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s: %v", path, err)
			} else if link[2] != "" && !slices.Contains(anchors(pages[target]), link[2]) {
				t.Errorf("%s: no heading for %s#%s", path, link[1], link[2])
			}
		}
	}
	for path, text := range filesEndingIn(t, ".go") {
		for _, page := range regexp.MustCompile(`docs/[a-z-]+\.md`).FindAllString(text, -1) {
			if _, err := os.Stat(filepath.Join(testserver.Root(), page)); err != nil {
				t.Errorf("%s: %v", path, err)
			}
		}
	}
}
