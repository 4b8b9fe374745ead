package distlock

import (
	"context"
	"time"
)

const (
	// sweepRest keeps sweeping to a hundredth of the time, however many results there are.
	sweepRest      = 100
	leastSweepRest = time.Second
	sweepPatience  = time.Minute
)

// startSweeping looks at once for the results that other processes left. Close
// gives that a moment, or processes that each make one call would never sweep.
func (l *Locker) startSweeping() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.sweepSooner == nil && !l.closing {
		l.sweepSooner, l.inFirstSweep = make(chan struct{}, 1), true
		l.goroutines.Go(l.sweepLoop)
	}
}

func (l *Locker) sweepWithin(delay time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if due := time.Now().Add(delay); l.sweepAt.IsZero() || due.Before(l.sweepAt) {
		l.sweepAt = due
		signal(l.sweepSooner)
	}
}

func (l *Locker) sweepLoop() {
	l.sweep() // it may have had to connect, so its time says nothing about the work
	for rested := time.Now().Add(leastSweepRest); ; {
		var due <-chan time.Time
		l.mu.Lock()
		l.inFirstSweep = false
		l.tellClose()
		if !l.sweepAt.IsZero() {
			due = time.After(max(time.Until(l.sweepAt), time.Until(rested)))
		}
		l.mu.Unlock()
		select {
		case <-l.renewing.Done():
			return
		case <-l.sweepSooner:
		case <-due:
			rested = l.sweep()
		}
	}
}

// sweep returns the earliest time for the next.
func (l *Locker) sweep() time.Time {
	began := time.Now()
	l.mu.Lock()
	l.sweepAt = time.Time{}
	l.mu.Unlock()
	ctx, cancel := context.WithTimeout(l.life, sweepPatience)
	defer cancel()
	next, err := l.info.Results.Sweep(ctx)
	if err != nil && l.life.Err() == nil {
		l.config.Logger.Warn("distlock: expired results could not be removed, which will be tried again", "error", err)
		next = l.config.TTL
	}
	if next > 0 {
		l.sweepWithin(next)
	}
	return time.Now().Add(min(max(time.Since(began)*sweepRest, leastSweepRest), time.Hour))
}
