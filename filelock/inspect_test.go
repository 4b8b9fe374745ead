//go:build unix

package filelock_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gofrs/flock"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
)

func holders(t *testing.T, locker *distlock.Locker, want int) []distlock.Claimant {
	t.Helper()
	line := locktest.Succeeds(locker.Inspect(t.Context(), "job"))(t)
	if len(line.Holders) != want {
		t.Fatalf("want %d holders: %+v", want, line)
	}
	return line.Holders
}

func TestBreakEndsOnlyTheReadersThatItAnnounced(t *testing.T) {
	locker := locktest.Open(t, "file://"+t.TempDir()+"?ttl=2s")
	read := func() *distlock.Lease {
		return locktest.UnlockAtClose(locktest.Succeeds(locker.RWMutex("job").RLock(t.Context()))(t))
	}
	first, alone := read(), holders(t, locker, 1)[0]
	second := read()
	if err := locker.Break(t.Context(), alone); err == nil || !strings.Contains(err.Error(), "more readers") {
		t.Fatalf("got %v", err)
	}
	holder := holders(t, locker, 2)[0]
	if holder.OtherLocks != 1 {
		t.Fatalf("%d other locks are announced", holder.OtherLocks)
	}
	locktest.Must(t, locker.Break(t.Context(), holder))
	holders(t, locker, 0)
	locktest.Lost(t, first, locktest.Timeout)
	locktest.Lost(t, second, locktest.Timeout)
}

// Breaks race with releases and grants. A hold is lost only if it was the one that a Break named.
func TestBreakNeverHitsAnotherHold(t *testing.T) {
	url := "file://" + t.TempDir()
	var (
		lost, broken sync.Map
		running      sync.WaitGroup
		breaks       atomic.Int32
	)
	ctx, stop := context.WithTimeout(t.Context(), locktest.Timeout)
	defer stop()
	for range 3 {
		locker, operator := locktest.Open(t, url), locktest.Open(t, url)
		running.Go(func() {
			for lease, err := locker.Mutex("job").Lock(ctx); err == nil; lease, err = locker.Mutex("job").Lock(ctx) {
				line, _ := operator.Inspect(t.Context(), "job") // only holders that it shows are broken
				for _, holder := range line.Holders {
					running.Go(func() {
						if operator.Break(t.Context(), holder) == nil {
							broken.Store(holder.Token, true)
							breaks.Add(1)
						}
					})
				}
				time.Sleep(time.Duration(lease.Token()/64%4) * 100 * time.Microsecond) // work, which varies who is first
				if errors.Is(lease.Unlock(t.Context()), distlock.ErrLost) {
					lost.Store(lease.Token(), true)
				}
				if breaks.Load() >= 200 {
					stop()
				}
			}
		})
	}
	running.Wait()
	for token := range lost.Range {
		if _, named := broken.Load(token); !named {
			t.Errorf("the hold %d was lost, but not broken", token)
		}
	}
	if breaks.Load() < 200 {
		t.Errorf("only %d breaks succeeded", breaks.Load())
	}
}

func TestMetadataOfKilledProcessesIsIgnoredAndRemoved(t *testing.T) {
	dir := t.TempDir()
	locker := locktest.Open(t, "file://"+dir)
	dir = filepath.Join(dir, "distlock")
	for _, name := range []string{"job", "forgotten"} {
		metadataDir := filepath.Join(dir, ".distlock-claims", digest(name))
		locktest.Must(t, os.MkdirAll(metadataDir, 0o700))
		for _, metadataFile := range []string{"wait-x-A", "wait-s-B", "hold-1-C"} {
			locktest.Must(t, os.WriteFile(filepath.Join(metadataDir, metadataFile), []byte(`{"v":1,"mode":"exclusive"}`+"\n"+name), 0o600))
		}
	}
	locktest.Must(t, locktest.Succeeds(locker.RWMutex("job").TryRLock(t.Context()))(t).Unlock(t.Context()))
	if left := locktest.Succeeds(stored(dir))(t); len(left) != 4 {
		t.Errorf("after the release there is %q", left)
	}
	for line, err := range locker.List(t.Context(), "") {
		t.Errorf("List gives %+v, %v", line, err)
	}
	if left := locktest.Succeeds(stored(dir))(t); len(left) != 0 {
		t.Errorf("after List there is %q", left)
	}
}

func TestEmptyPrefixShowsOtherProgramsAndBreaksNothing(t *testing.T) {
	dir := t.TempDir()
	locker, other := locktest.Open(t, "file://"+dir+"?prefix="), flock.New(filepath.Join(dir, "job"))
	holders(t, locker, 0)
	locktest.Must(t, other.RLock())
	foreign := holders(t, locker, 1)[0]
	lease := locktest.Succeeds(locker.RWMutex("job").TryRLock(t.Context()))(t)
	locktest.Must(t, other.Unlock())
	own := holders(t, locker, 1)[0]
	if !foreign.Foreign || own.Foreign || own.PID != os.Getpid() {
		t.Errorf("the holders are %+v and %+v", foreign, own)
	}
	if err := locker.Break(t.Context(), own); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("Break: %v", err)
	}
	if locked, err := other.TryLock(); locked || err != nil {
		t.Errorf("flock got in beside a reader: %t, %v", locked, err)
	}
	locktest.Must(t, lease.Unlock(t.Context()))
	holders(t, locker, 0)
}

func TestEachClaimShowsItsOwnLabel(t *testing.T) {
	url := "file://" + t.TempDir()
	locker, other := locktest.Open(t, url, distlock.WithOwner("billing")), locktest.Open(t, url)
	locktest.UnlockAtClose(locktest.Succeeds(locker.RWMutex("job", distlock.WithLabel("10.0.0.1:80")).RLock(t.Context()))(t))
	locktest.UnlockAtClose(locktest.Succeeds(locker.RWMutex("job").RLock(t.Context()))(t))
	go func() { _, _ = other.Mutex("job", distlock.WithLabel("next")).Lock(t.Context()) }()
	locktest.Eventually(t, "the labels are shown", func() bool {
		line := locktest.Succeeds(locker.Inspect(t.Context(), "job"))(t)
		var labels []string
		for _, c := range slices.Concat(line.Holders, line.Waiters) {
			labels = append(labels, c.Owner)
		}
		slices.Sort(labels)
		return slices.Equal(labels, []string{"10.0.0.1:80", "billing", "next"})
	})
}
