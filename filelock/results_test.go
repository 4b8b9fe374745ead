package filelock_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/once"
)

func TestDamageIsReportedAndOldDraftsAreSwept(t *testing.T) {
	dir := t.TempDir()
	locker, results := locktest.Open(t, "file://"+dir), filepath.Join(dir, "distlock", ".distlock-results")
	locktest.Must(t, os.Mkdir(results, 0o700))
	for name, content := range map[string]string{
		digest("short"): "done\r\n", digest("text"): "someone saved a note over this\n", digest("zeros"): strings.Repeat("\x00", 40),
		digest("expired"): "\x00\x00\x00\x00\x00\x00\x00\x40\x00\x00\x00\x00\x00\x00\x00\x01=done", "old.draft": "", "new.draft": "",
	} {
		locktest.Must(t, os.WriteFile(filepath.Join(results, name), []byte(content), 0o600))
	}
	locktest.Must(t, os.Chtimes(filepath.Join(results, "old.draft"), time.Time{}, time.Now().Add(-2*time.Hour)))

	next := locktest.Succeeds(locker.Driver().Info().Results.Sweep(t.Context()))(t)
	want := []string{digest("short"), digest("text"), "new.draft"}
	slices.Sort(want)
	if left := locktest.Succeeds(stored(results))(t); !slices.Equal(left, want) || next <= 0 || next > time.Hour {
		t.Errorf("the sweep left %q, and comes again in %v", left, next)
	}
	for _, key := range []string{"short", "text"} {
		_, err := once.Do(t.Context(), locker, key, time.Hour, func(context.Context) ([]byte, error) { return nil, errors.New("it ran") })
		if err == nil || !strings.Contains(err.Error(), "remove it") {
			t.Errorf("%s: %v", key, err)
		}
	}
}
