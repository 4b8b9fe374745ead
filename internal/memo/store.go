// Package memo keeps the results behind packages once, idempotency and
// gocronlock, and removes them when they have expired.
package memo

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/lazy"
	"github.com/distlock/distlock/internal/tasks"
)

const sweepTimeout = time.Minute

// A Store is one Locker's access to results. The Locker sets the exported fields.
type Store struct {
	Conn   *lazy.Conn
	Config driver.Config
	// Serving ends when the Locker stops serving calls, and Life ends when it closes its driver.
	Serving, Life context.Context

	sweeper sync.WaitGroup

	mu         sync.Mutex    // guards the fields below
	firstSweep chan struct{} // nil until the sweeper starts, and closed after its first sweep
	sooner     chan struct{} // tells the sweeper that sweepAt has changed
	sweepAt    time.Time     // zero if no sweep is planned
	saves      saveTally     // since the last sweep began
}

// AwaitFirstSweep waits up to limit for a first sweep that has started. Close calls
// it, because otherwise processes that each make one call would never finish a sweep.
func (s *Store) AwaitFirstSweep(limit time.Duration) {
	s.mu.Lock()
	firstSweep := s.firstSweep
	s.mu.Unlock()
	if firstSweep != nil {
		select {
		case <-firstSweep:
		case <-time.After(limit):
		}
	}
}

// Wait returns once the sweeper has stopped. Call it after Life has ended.
func (s *Store) Wait() {
	s.mu.Lock()
	started := s.firstSweep != nil // no sweeper starts after this, since Serving has ended
	s.mu.Unlock()
	if started {
		s.sweeper.Wait()
	}
}

// startSweeping looks at once for expired results that other processes have left.
func (s *Store) startSweeping() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.firstSweep == nil && s.Serving.Err() == nil {
		s.firstSweep, s.sooner = make(chan struct{}), make(chan struct{}, 1)
		s.sweeper.Go(s.sweepLoop)
	}
}

// saved plans the removal of a result whose save took that long.
func (s *Store) saved(keep, took time.Duration) {
	s.mu.Lock()
	s.saves.count++
	s.saves.took += took
	s.saves.keeps += min(keep, longestRest)
	s.mu.Unlock()
	s.sweepWithin(keep)
}

func (s *Store) sweepWithin(delay time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if due := time.Now().Add(delay); s.sweepAt.IsZero() || due.Before(s.sweepAt) {
		s.sweepAt = due
		select {
		case s.sooner <- struct{}{}:
		default:
		}
	}
}

func (s *Store) sweepLoop() {
	s.sweep() // the first sweep may have had to connect, so its duration says nothing about the work
	close(s.firstSweep)
	for rested := time.Now().Add(shortestRest); ; {
		var due <-chan time.Time
		s.mu.Lock()
		if !s.sweepAt.IsZero() {
			due = time.After(max(time.Until(s.sweepAt), time.Until(rested)))
		}
		s.mu.Unlock()
		select {
		case <-s.Serving.Done():
			return
		case <-s.sooner:
		case <-due:
			rested = s.sweep()
		}
	}
}

// sweep returns the earliest time for the next sweep.
func (s *Store) sweep() time.Time {
	began := time.Now()
	s.mu.Lock()
	saves := s.saves
	s.sweepAt, s.saves = time.Time{}, saveTally{since: began}
	s.mu.Unlock()
	ctx, cancel := context.WithTimeout(s.Life, sweepTimeout)
	defer cancel()
	var next time.Duration
	results, err := s.results(ctx)
	if err == nil {
		next, err = results.Sweep(ctx)
	}
	if err != nil && s.Life.Err() == nil {
		s.Config.Logger.Warn("distlock: expired results could not be removed, which will be tried again", "error", err)
		next = s.Config.TTL
	}
	if next > 0 {
		s.sweepWithin(next)
	}
	ended := time.Now()
	return ended.Add(saves.rest(began, ended))
}

func (s *Store) results(ctx context.Context) (driver.Results, error) {
	store, err := s.Conn.Get(ctx)
	if err != nil {
		return nil, err
	} else if store.Guarantees.ResultBytes == 0 {
		return nil, failure.Unsupported("place for results")
	}
	return store.Results, nil
}

func (s *Store) loadOnce(ctx context.Context, key string) ([]byte, error) {
	results, err := s.results(ctx)
	if err != nil {
		return nil, err
	}
	kept, err := results.Load(ctx, key)
	return kept.Value, err
}

// limit is the size of the largest result. The store must have answered a request.
func (s *Store) limit() int { return s.Conn.Current().Guarantees.ResultBytes }

// retry repeats call through an outage, until ctx ends.
func (s *Store) retry(ctx context.Context, call func(context.Context) error) error {
	for failures := 1; ; failures++ {
		bounded, cancel := context.WithTimeout(ctx, s.Config.Timeout)
		err := call(bounded)
		cancel()
		if !errors.Is(err, driver.ErrUnavailable) && !failure.IsContextError(err) {
			return err
		}
		if !tasks.Sleep(ctx, failure.Backoff(failures, failure.OutagePause)) {
			return failure.Join(failure.OfContext(ctx), failure.AsOutage(err))
		}
	}
}
