package locktest

import (
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
)

// HeldSinceLeavesOutTheWait checks the time of the grant that inspection shows, for each kind of hold that the store has.
func HeldSinceLeavesOutTheWait(t *testing.T, url string) {
	t.Helper()
	first, second := Open(t, url), Open(t, url)
	kinds := map[string]func() (*distlock.Lease, error){
		"writer": func() (*distlock.Lease, error) { return second.Mutex("writer").Lock(t.Context()) },
		"reader": func() (*distlock.Lease, error) { return second.RWMutex("reader").RLock(t.Context()) },
	}
	if second.Guarantees().Permits {
		kinds["permit"] = func() (*distlock.Lease, error) { return second.Semaphore("permit", 1).Lock(t.Context()) }
	}
	for name, lock := range kinds {
		var line []driver.Claimant
		inspect := func() []driver.Claimant {
			line = Succeeds(first.Driver().Info().Inspector.Inspect(t.Context(), name))(t)
			return line
		}
		holder, granted := Lock(t, first, name), make(chan Outcome, 1)
		go func() {
			lease, err := lock()
			granted <- Outcome{Lease: UnlockAtClose(lease), Err: err}
		}()
		Eventually(t, "it has waited a while", func() bool { return len(inspect()) == 2 && time.Since(line[1].Since) > 20*time.Millisecond })
		if !line[1].HeldSince.IsZero() {
			t.Errorf("a waiting %s has held since %v", name, line[1].HeldSince)
		}
		released := time.Now().Truncate(time.Millisecond)
		Must(t, holder.Unlock(t.Context()))
		Granted(t, granted, Timeout)
		seen := time.Now()
		Start(t.Context(), second, name) // a waiter of the same Locker may watch the hold before its first renewal
		Eventually(t, "the store knows of the grant", func() bool { return !inspect()[0].HeldSince.IsZero() })
		if since := line[0].HeldSince; since.Before(released) || since.After(seen) {
			t.Errorf("a %s that was granted from %v to %v has held since %v", name, released, seen, since)
		}
	}
}
