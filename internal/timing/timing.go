// Package timing runs tests whose subject is a real server's timing. A limit that was
// missed while the test process could not run is no evidence, so such a test is repeated.
package timing

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

const (
	attempts = 4
	// A timer that fires shortestPause late shows a pause. A lease of 2 s has twice that to spare.
	shortestPause, step = 100 * time.Millisecond, 20 * time.Millisecond
	// Short pauses add up too. An idle machine's timers lose a twentieth of the time at most.
	starvedShare = 0.2
)

// An attempt is one run of a test.
type attempt struct {
	last, discarded         bool
	began                   time.Time
	longestPause, allPauses atomic.Int64
	due                     atomic.Pointer[time.Time] // when the timer that watches for pauses should fire next
}

// running maps each test that Run has started to its attempt.
var running sync.Map

// Run runs test as a subtest. An attempt that [Miss] ends after a pause shows as skipped, and another follows.
func Run(t *testing.T, name string, test func(*testing.T)) {
	for number, again := 1, true; again; number++ {
		awaitCalm()
		a := &attempt{last: number == attempts, began: time.Now()}
		passed := t.Run(name, func(t *testing.T) {
			running.Store(t, a)
			defer running.Delete(t)
			a.watch(t)
			test(t)
		})
		again = passed && a.discarded
	}
}

// starting lets one attempt start at a time, so that each sees the load of those before it.
var starting sync.Mutex

// awaitCalm returns once timers are on time, or after a second. Tests that all
// connect at once would starve each other, and their timeouts would add more load.
func awaitCalm() {
	starting.Lock()
	defer starting.Unlock()
	const steps = 3
	for limit := time.Now().Add(time.Second); time.Now().Before(limit); {
		began := time.Now()
		for range steps {
			time.Sleep(step)
		}
		if 1-(steps*step).Seconds()/time.Since(began).Seconds() < starvedShare/2 {
			return
		}
	}
}

// Miss ends a test that has missed a time limit, or has lost a lease that it meant to keep.
// The test fails unless [Run] can repeat it. Never call it for two holders at once.
func Miss(t testing.TB, format string, arguments ...any) {
	t.Helper()
	message := fmt.Sprintf(format, arguments...)
	if found, repeatable := running.Load(t); repeatable {
		a := found.(*attempt)
		pause := a.pause()
		if all := time.Duration(a.allPauses.Load()); all.Seconds() >= starvedShare*time.Since(a.began).Seconds() {
			pause = max(pause, all)
		}
		if pause >= shortestPause {
			message += fmt.Sprintf(" (the test process did not run for %.2fs)", pause.Seconds())
		}
		if pause >= shortestPause && !a.last {
			a.discarded = true
			t.Skip("to be repeated: ", message)
		}
	}
	t.Fatal(message)
}

// pause returns the longest pause so far, including one that has only just ended.
func (a *attempt) pause() time.Duration {
	return max(time.Since(*a.due.Load()), time.Duration(a.longestPause.Load()))
}

func (a *attempt) watch(t *testing.T) {
	var watching sync.WaitGroup
	t.Cleanup(watching.Wait)
	a.due.Store(new(time.Now().Add(step)))
	watching.Go(func() {
		for t.Context().Err() == nil {
			time.Sleep(time.Until(*a.due.Load()))
			a.longestPause.Store(int64(a.pause()))
			a.allPauses.Add(int64(time.Since(*a.due.Load())))
			a.due.Store(new(time.Now().Add(step)))
		}
	})
}
