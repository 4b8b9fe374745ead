package once_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/once"
)

// slowSweeps takes about as long as ZooKeeper, which reads every result and removes each with a write of its own.
type slowSweeps struct {
	driver.Results

	mu       sync.Mutex // guards the fields below
	expiries []time.Time
	peak     int
	sweeping time.Duration
}

func (s *slowSweeps) Save(ctx context.Context, result driver.Result) error {
	time.Sleep(time.Millisecond)
	s.mu.Lock()
	s.expiries = append(s.expiries, time.Now().Add(result.Keep))
	s.peak = max(s.peak, len(s.expiries))
	s.mu.Unlock()
	return s.Results.Save(ctx, result)
}

func (s *slowSweeps) Sweep(context.Context) (next time.Duration, _ error) {
	s.mu.Lock()
	stored := len(s.expiries)
	s.expiries = slices.DeleteFunc(s.expiries, time.Now().After)
	took := time.Duration(stored)*200*time.Microsecond + time.Duration(stored-len(s.expiries))*time.Millisecond
	if s.sweeping += took; len(s.expiries) > 0 {
		next = max(time.Until(slices.MinFunc(s.expiries, time.Time.Compare)), 1)
	}
	s.mu.Unlock()
	time.Sleep(took)
	return next, nil
}

// saveSteadily saves results that are each kept for 2 s, one in every interval, for that span.
func saveSteadily(t *testing.T, store *slowSweeps, interval, span time.Duration) {
	locker := locktest.OpenWithResults(t, "mem://", 64, func(results driver.Results) driver.Results { store.Results = results; return store })
	for i := range span / interval {
		locktest.Succeeds(once.Do(t.Context(), locker, fmt.Sprint(i), 2*time.Second, func(context.Context) ([]byte, error) { return nil, nil }))(t)
		time.Sleep(interval)
	}
	locktest.Must(t, locker.Close())
}

func TestWhatIsStoredStaysInProportionToWhatIsLive(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var store slowSweeps
		if saveSteadily(t, &store, 25*time.Millisecond, time.Minute); store.peak > 3*80 {
			t.Errorf("%d results were stored, and 80 live", store.peak)
		}
	})
}

func TestFewShortResultsDoNotKeepALargeStoreSweeping(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := slowSweeps{expiries: slices.Repeat([]time.Time{time.Now().Add(24 * time.Hour)}, 5000)}
		if saveSteadily(t, &store, time.Second, 10*time.Minute); store.sweeping > 10*time.Minute/50 {
			t.Errorf("sweeps took %v of ten minutes", store.sweeping)
		}
	})
}
