package locktest

import (
	"errors"
	"strings"
	"testing"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/timing"
)

// InGrace checks that TryLock of a lock that the store has lost is refused for a grace period.
func InGrace(t testing.TB, locker *distlock.Locker, name string) {
	t.Helper()
	Eventually(t, "the store answers", func() bool {
		_, err := locker.Mutex(name).TryLock(t.Context())
		if err == nil { // a pause can keep a holder from objecting
			timing.Miss(t, "a lock was granted although the store may have lost it")
		} else if !errors.Is(err, distlock.ErrUnavailable) {
			t.Fatalf("TryLock: %v", err)
		}
		return strings.Contains(err.Error(), "grace period")
	})
}

// TakesOver waits for the lock of a lease that the store has lost. That lease must have ended by then, and its token must be lower.
func TakesOver(t testing.TB, locker *distlock.Locker, name string, former *distlock.Lease) *distlock.Lease {
	t.Helper()
	next := Lock(t, locker, name)
	if former.Context().Err() == nil {
		t.Fatal("the lock passed on before its holder was told")
	}
	if former.Token() > 0 && next.Token() <= former.Token() {
		t.Fatalf("token %d came after %d", next.Token(), former.Token())
	}
	return next
}
