package filelock_test

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gofrs/flock"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/conformance"
	_ "github.com/distlock/distlock/filelock"
	"github.com/distlock/distlock/internal/testkit/locktest"
)

func digest(name string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(name))) }

// stored lists what is below dir, but for the entries of which there is only ever one.
func stored(dir string) (paths []string, err error) {
	fixed := []string{".", ".distlock-sequence", ".distlock-sequence.lock", ".distlock-claims", ".distlock-results"}
	err = fs.WalkDir(os.DirFS(dir), ".", func(path string, _ fs.DirEntry, err error) error {
		if !slices.Contains(fixed, path) {
			paths = append(paths, path)
		}
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		return err
	})
	return paths, err
}

func harness(dir string) conformance.Harness {
	return conformance.Harness{
		URL: "file://" + dir,
		TTL: 2 * time.Second,
		Stored: func(_ context.Context, prefix string) (int, error) {
			paths, err := stored(filepath.Join(dir, prefix))
			return len(paths), err
		},
		Drop: func(_ context.Context, prefix, name string) error {
			return os.Remove(filepath.Join(dir, prefix, digest(name)+".lock"))
		},
	}
}

func TestConformance(t *testing.T) {
	locktest.Slow(t)
	t.Parallel()
	conformance.Run(t, harness(t.TempDir()))
}

func TestAdapted(t *testing.T) {
	locktest.Slow(t)
	t.Parallel()
	conformance.RunAdapted(t, harness(t.TempDir()))
}

func TestEmptyPrefixSharesLocksWithFlock(t *testing.T) {
	dir := t.TempDir()
	locker := locktest.Open(t, "file://"+dir+"?prefix=")
	other := flock.New(filepath.Join(dir, "job.lock"))
	locktest.Must(t, other.Lock())
	locktest.Refused(t, locker, "job.lock")
	locktest.Must(t, other.Unlock())
	locktest.Lock(t, locker, "job.lock")
	if locked, err := other.TryLock(); locked || err != nil {
		t.Fatalf("flock got in: %t, %v", locked, err)
	}
	for _, name := range []string{"../out", "a/b", ".", "..", "a\x00", ".distlock-sequence", strings.Repeat("n", 256)} {
		if _, err := locker.Mutex(name).TryLock(t.Context()); !errors.Is(err, distlock.ErrInvalidName) {
			t.Errorf("%q: got %v", name, err)
		}
	}
}

func TestTokensRiseWhenTheCounterIsLostOrAheadOfTheClock(t *testing.T) {
	dir := t.TempDir()
	counter := filepath.Join(dir, "distlock", ".distlock-sequence")
	locker := locktest.Open(t, "file://"+dir)
	earlier := locktest.Cycle(t, locker, "job")
	locktest.Must(t, os.Remove(counter))
	if later := locktest.Cycle(t, locker, "job"); later <= earlier {
		t.Errorf("token %d came after %d", later, earlier)
	}
	locktest.Must(t, os.WriteFile(counter, []byte{1, 0, 0, 0, 0, 0, 0, 0}, 0o600))
	if token, want := locktest.Cycle(t, locker, "job"), int64(1<<56+1)*64; token != want {
		t.Errorf("token %d, want %d", token, want)
	}
}

func TestOpenExplains(t *testing.T) {
	dir := t.TempDir()
	locktest.Must(t, os.WriteFile(filepath.Join(dir, ".distlock-sequence"), []byte("12\r\n"), 0o600))
	_ = locktest.OpenFails(t, "file://", "three slashes")
	_ = locktest.OpenFails(t, "file://tmp/locks", "three slashes")
	_ = locktest.OpenFails(t, "file://"+dir+"/.distlock-sequence", "writable")
	_ = locktest.OpenFails(t, "file://"+dir+"?tll=1s", `"tll"`, "ttl")
	_ = locktest.OpenFails(t, "file://"+dir+"?prefix=", "damaged", "remove it")
}

func TestSpellingsOfOneDirectory(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "my locks")
	locktest.Lock(t, locktest.Open(t, "file://"+dir), "job")
	for _, url := range []string{"file:" + dir, " FILE://localhost" + dir + "/\n", "file://" + strings.ReplaceAll(dir, " ", "%20")} {
		locktest.Refused(t, locktest.Open(t, url), "job")
	}
}

func TestLazyOpenChecksTheURLAndCreatesNothing(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "locks")
	_ = locktest.OpenFails(t, "file://tmp/locks?connect=lazy", "three slashes")
	locker := locktest.Open(t, "file://"+dir+"?connect=lazy")
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the directory: %v", err)
	}
	assumed := locker.Guarantees()
	if locktest.Cycle(t, locker, "job"); locker.Guarantees() != assumed {
		t.Errorf("%+v became %+v", assumed, locker.Guarantees())
	}
}

func TestRaiseCoversWaitersAndSkipsNothing(t *testing.T) {
	const above = 1 << 55
	url := "file://" + t.TempDir()
	locker, other := locktest.Open(t, url), locktest.Open(t, url)
	tokens, lease := locker.Driver().Info().Tokens, locktest.Lock(t, locker, "job")
	waiter := locktest.Start(t.Context(), other, "job")
	if highest := locktest.Succeeds(tokens.Raise(t.Context(), 0))(t); highest < lease.Token()/64 {
		t.Errorf("the highest sequence is %d, after the token %d", highest, lease.Token())
	}
	for _, floor := range []int64{above, above, 7, 0} {
		if highest := locktest.Succeeds(tokens.Raise(t.Context(), floor))(t); highest != above {
			t.Errorf("after a raise to %d the highest sequence is %d", floor, highest)
		}
	}
	locktest.Must(t, lease.Unlock(t.Context()))
	if token := locktest.Granted(t, waiter, locktest.Timeout).Token(); token != (above+1)*64 {
		t.Errorf("the waiter's token is %d", token)
	}
}
