package cas

import (
	"sync"
	"time"
)

// A Locker whose new claims on one name have met busyAfter conflicts in
// a period starts no more of them in the last quarter of that period.
const (
	period    = 800 * time.Millisecond
	busyAfter = 3
)

// A backoff leaves a busy record alone for long enough that a distant client's write can get through.
// Random pauses would not, since many near clients fill each other's gaps. So all pause together, by the store's clock.
type backoff struct {
	mu        sync.Mutex // guards the fields below
	ends      time.Time  // of the period in which the conflicts were counted
	conflicts map[string]int
}

func (b *backoff) count(key string, now time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if ends := now.Truncate(period).Add(period); !ends.Equal(b.ends) {
		b.ends, b.conflicts = ends, map[string]int{}
	}
	b.conflicts[key]++
}

func (b *backoff) delay(key string, now time.Time) time.Duration {
	b.mu.Lock()
	defer b.mu.Unlock()
	if left := b.ends.Sub(now); b.conflicts[key] >= busyAfter && 0 < left && left <= period/4 {
		return left
	}
	return 0
}
