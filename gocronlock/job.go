package gocronlock

import (
	"cmp"
	"sync"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock"
)

const (
	// minKeep is the shortest time for which a start is stored, and so how far clocks may differ.
	minKeep = time.Hour
	// minFirstKeep replaces minKeep at a replica's first firing, when it does not know the period yet.
	minFirstKeep = 24 * time.Hour
	// minFirstWindow is for jobs that start immediately, when the replica's age is too short to be a window.
	minFirstWindow = 750 * time.Millisecond
)

// A jobState is what a replica remembers of one job.
//
// gocron does not say which tick it fires for. Usually the time since the replica's last firing
// is the period, and a new start within nine tenths of that time belongs to this tick. Each start is
// stamped by the clock that fired it, so on a cron schedule the stamps of one tick agree even if the clocks do not.
//
// LimitModeWait breaks that estimate: it holds firings back, and then delivers them in quick
// succession. So the replica also counts the others' starts, and matches each with one such firing.
// The count is dropped once the replica fires at the normal pace, since other modes drop ticks instead.
type jobState struct {
	created time.Time                      // when New was called
	running atomic.Pointer[distlock.Lease] // nil unless the job runs on this replica

	mu    sync.Mutex // guards the fields below
	fired time.Time
	seen  int64 // the last start that this replica read or stored, in Unix nanoseconds
	// surplus is the others' starts less the firings that did not run the job here.
	surplus int
	// A firing that follows the previous one within quick is taken to come from a backlog.
	quick time.Duration
}

// A firing is one call of Lock.
type firing struct {
	at    time.Time
	first bool
	gap   time.Duration // since the previous firing, or since New
	seen  int64
}

// keep is how long to store a start that this firing makes.
func (f firing) keep() time.Duration {
	if f.first {
		return max(f.gap, minFirstKeep)
	}
	return max(f.gap, minKeep)
}

func (j *jobState) fire() firing {
	j.mu.Lock()
	defer j.mu.Unlock()
	now := time.Now()
	f := firing{at: now, first: j.fired.IsZero(), gap: now.Sub(cmp.Or(j.fired, j.created)), seen: j.seen}
	// If the previous firing neither ran the job nor found it started, one start may still be its match.
	j.fired, j.surplus = now, max(j.surplus, -1)-1
	return f
}

// isServed reports whether another replica has started the job for f's tick. started is the last start, or 0.
func (j *jobState) isServed(f firing, started int64, starts history) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	unseen := starts.count(cmp.Or(j.seen, j.created.UnixNano()), started)
	window := nineTenths(f.gap)
	quick := window / time.Duration(unseen+1)
	if f.first {
		// The time since New may span ticks from before Start, so only the history can give the period.
		window = max(f.gap, minFirstWindow)
		if period := starts.period(quick); period > 0 {
			window, quick = min(window, nineTenths(period)), min(quick, nineTenths(period))
		}
	}
	j.surplus += unseen
	inBacklog := f.gap < j.quick
	inStep := unseen == 1 && (f.gap-time.Duration(started-j.seen)).Abs() < f.gap/10
	if inBacklog {
		j.quick -= f.gap / 8 // an estimate that is too high must not last
	} else {
		j.quick = quick
		if unseen == 0 || inStep {
			j.surplus = min(j.surplus, unseen-1)
		}
	}
	// A start that an earlier firing has seen belongs to an earlier tick, whatever its time.
	served := started != j.seen && f.at.Sub(time.Unix(0, started)) < window || inBacklog && j.surplus >= 0
	j.seen = started
	if served {
		j.surplus = max(j.surplus, 0)
	}
	return served
}

// start records that f runs the job.
func (j *jobState) start(f firing) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.seen = f.at.UnixNano()
	if j.surplus > 0 {
		j.surplus++ // f has used none of the others' starts
	} else {
		j.surplus = 0
	}
}

func nineTenths(d time.Duration) time.Duration { return d / 10 * 9 }
