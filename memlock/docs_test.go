package memlock_test

import (
	"context"
	"crypto/rand"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/memlock"
	"github.com/distlock/distlock/once"
)

var open = locktest.Open

// runs counts how often the Lockers run one function between them, and closes them.
func runs(t *testing.T, lockers ...*distlock.Locker) (count int) {
	for _, locker := range lockers {
		locktest.Succeeds(once.Do(t.Context(), locker, "job", time.Hour, func(context.Context) ([]byte, error) {
			count++
			return nil, nil
		}))(t)
		locktest.Must(t, locker.Close())
	}
	return count
}

func TestResultsOutliveLockersButNotARandomName(t *testing.T) {
	for range 2 { // as with -count=2
		url := "mem://" + rand.Text() // from crypto/rand
		first, second := open(t, url), open(t, url)
		if count := runs(t, first, second); count != 1 {
			t.Errorf("in a new store the function ran %d times", count)
		}
		if runs(t, open(t, url)) != 0 {
			t.Error("the result ended with its Lockers")
		}
	}
}

func TestFailStagesAnOutage(t *testing.T) {
	ctx, locker := t.Context(), open(t, "mem://")
	memlock.Fail(locker, distlock.ErrUnavailable)
	if _, err := locker.Mutex("job").TryLock(ctx); !errors.Is(err, distlock.ErrUnavailable) {
		t.Errorf("during the outage: %v", err)
	}
	memlock.Fail(locker, nil)
	locktest.Cycle(t, locker, "job")
}

func TestCutLockerKeepsItsLocksForTheTTL(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		url := "mem://" + rand.Text() + "?ttl=30s"
		killed, other := open(t, url), open(t, url)
		lease := locktest.Lock(t, killed, "job")
		memlock.Cut(killed)
		began := time.Now()
		memlock.Fail(killed, nil)
		_, err := killed.Mutex("free").TryLock(t.Context())
		if !errors.Is(context.Cause(lease.Context()), distlock.ErrLost) || !errors.Is(err, distlock.ErrUnavailable) {
			t.Errorf("the lease's cause is %v, and TryLock returned %v", context.Cause(lease.Context()), err)
		}
		if err := lease.Unlock(t.Context()); !errors.Is(err, distlock.ErrLost) {
			t.Errorf("Unlock returned %v", err)
		}
		locktest.Must(t, killed.Close())
		locktest.Succeeds(other.Mutex("job").Lock(t.Context()))(t)
		if waited := time.Since(began); waited != 30*time.Second {
			t.Errorf("the lock passed on after %v", waited)
		}
	})
}
