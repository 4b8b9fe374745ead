package locktest

import (
	"bufio"
	"cmp"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
)

// A hold is one line of a contender's output. Its kind is 0 for a writer, 1 for a reader and 2 for one of two permits.
type hold struct {
	release, kind        int
	token, entered, left int64
}

// ExcludesTheLastRelease has one program, built at the last release and from the tree at root, contend with itself.
// It does so in each mode. url names none. Readers and permits take part if sharing is set, and always in lease mode.
func ExcludesTheLastRelease(t *testing.T, root, url string, sharing bool) {
	source := filepath.Join(root, "internal/testkit/locktest/testdata/contender.go")
	programs := []string{BuildAt(t, root, Releases[len(Releases)-1], source), BuildAt(t, root, "", source)}
	for name, mode := range map[string]string{"default": "", "row": "&mode=row", "lease": "&mode=lease"} {
		kinds := 1
		if sharing || name == "lease" {
			kinds = 3
		}
		t.Run(name, func(t *testing.T) { ContendAcrossReleases(t, programs, url+mode+"&prefix="+name, kinds) })
	}
}

// ContendAcrossReleases runs an earlier and a later build of the contender together, with that many kinds of hold.
func ContendAcrossReleases(t *testing.T, programs []string, url string, kinds int) {
	var (
		mu      sync.Mutex // guards holds and counts
		holds   []hold
		counts  [2][3]int
		running sync.WaitGroup
		stops   []func() error
	)
	t.Cleanup(func() { running.Wait(); t.Log("holds by release and kind:", counts) })
	for release, program := range programs {
		var complaints strings.Builder
		command := exec.CommandContext(t.Context(), program, url, fmt.Sprint(kinds), []string{"earlier", "current"}[release])
		command.Stderr = &complaints
		stops = append(stops, Succeeds(command.StdinPipe())(t).Close)
		lines := bufio.NewScanner(Succeeds(command.StdoutPipe())(t))
		Must(t, command.Start())
		running.Go(func() {
			for h := (hold{release: release}); lines.Scan(); {
				if _, err := fmt.Sscan(lines.Text(), &h.kind, &h.token, &h.entered, &h.left); err != nil {
					t.Error(err)
				}
				mu.Lock()
				holds = append(holds, h)
				counts[release][h.kind]++
				mu.Unlock()
			}
			if err := command.Wait(); err != nil {
				t.Errorf("%s: %v\n%s", program, err, &complaints)
			}
		})
		// The last release has made the tables by the time that the current one starts.
		Eventually(t, "the program holds in every way", func() bool {
			mu.Lock()
			defer mu.Unlock()
			return slices.Min(counts[release][:kinds]) >= 1+30*release
		})
	}
	for _, stop := range stops {
		Must(t, stop())
	}
	running.Wait()
	checkHolds(t, holds, kinds)
}

func checkHolds(t *testing.T, holds []hold, kinds int) {
	slices.SortFunc(holds, func(a, b hold) int { return cmp.Compare(a.entered, b.entered) })
	var (
		inside    []hold
		token     int64
		handovers [3]int // from one release to the other, by the kind of the later hold
	)
	for i, h := range holds {
		inside = slices.DeleteFunc(inside, func(other hold) bool { return other.left <= h.entered })
		switch {
		case len(inside) > 0 && (h.kind == 0 || h.kind != inside[0].kind || h.kind == 2 && len(inside) > 1):
			t.Fatalf("%+v held together with %+v", h, inside)
		case h.kind == 0 && h.token <= token:
			t.Fatalf("%+v came after the token %d", h, token)
		case i > 0 && holds[i-1].release != h.release:
			handovers[h.kind]++
		}
		inside, token = append(inside, h), max(token, h.token)
	}
	if t.Logf("%d holds; the releases alternated %v times", len(holds), handovers); slices.Min(handovers[:kinds]) < 10 {
		t.Fail()
	}
}
