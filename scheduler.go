package distlock

import (
	"container/heap"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/failure"
)

// A scheduler is a Locker's one queue of background requests: the next renewal
// of each hold, and the next attempt of each release that has failed. It never
// ends a lease for lack of an answer, because each claim's own timer does that.
// The Locker's mutex guards it.
type scheduler struct {
	locker *Locker
	claims claimHeap
	timer  *time.Timer
	due    time.Time // of the timer; zero if it is not set
	slow   bool      // the store answers, but its latest answer came late
}

// planLocked sets the time of a claim's next request.
func (s *scheduler) planLocked(c *claim, due time.Time) {
	c.due = due
	if c.heapIndex < 0 {
		heap.Push(&s.claims, c)
	} else {
		heap.Fix(&s.claims, c.heapIndex)
	}
	s.runByLocked(due)
}

// hastenLocked brings a planned request forward.
func (s *scheduler) hastenLocked(c *claim, latest time.Time) {
	if c.heapIndex >= 0 && latest.Before(c.due) {
		s.planLocked(c, latest)
	}
}

func (s *scheduler) removeLocked(c *claim) {
	if c.heapIndex >= 0 {
		heap.Remove(&s.claims, c.heapIndex)
	}
}

func (s *scheduler) runByLocked(due time.Time) {
	if s.timer == nil {
		s.due, s.timer = due, time.AfterFunc(time.Until(due), s.run)
	} else if s.due.IsZero() || due.Before(s.due) {
		s.due = due
		s.timer.Reset(time.Until(due))
	}
}

// run starts the requests that are due, and batches with them the renewals that soon will be.
func (s *scheduler) run() {
	l := s.locker
	l.mu.Lock()
	defer l.mu.Unlock()
	s.due = time.Time{}
	now := time.Now()
	var batch []*claim
	for until := now; len(s.claims) > 0 && !s.claims[0].due.After(until); {
		c := heap.Pop(&s.claims).(*claim)
		c.checkTimeLocked(now)
		if c.state == claimReleased {
			c.sendReleaseLocked()
		} else if c.state == claimHolding && l.serving.Err() == nil {
			c.woken = false
			batch, until = append(batch, c), now.Add(l.ttl()/12)
		}
	}
	for _, c := range batch {
		s.planLocked(c, now.Add(s.repeatAfterLocked(c.expires.Sub(now))))
	}
	if len(batch) > 0 {
		l.goroutines.Go(func() { s.renew(batch) })
	}
	if len(s.claims) > 0 {
		s.runByLocked(s.claims[0].due)
	}
}

// repeatAfterLocked returns when a renewal is sent again, in case it is lost or goes to a server that hangs.
// Repeats would keep an overloaded store overloaded, so a slow one gets none until the hold has little time left.
func (s *scheduler) repeatAfterLocked(left time.Duration) time.Duration {
	ttl := s.locker.ttl()
	if s.slow {
		return max(ttl/8, left-ttl*3/10)
	}
	return ttl / 8
}

// noteAnswerLocked records how long the store took for a request that succeeded.
func (s *scheduler) noteAnswerLocked(took time.Duration) { s.slow = took > s.locker.ttl()/20 }

func (s *scheduler) renew(due []*claim) {
	l := s.locker
	stored := make([]driver.Claim, len(due))
	for i, c := range due {
		stored[i] = c.stored
	}
	began := time.Now()
	ctx, cancel := context.WithTimeout(l.serving, l.ttl()/3)
	results := l.conn.Current().Driver.Renew(ctx, stored)
	cancel()
	if len(results) != len(due) {
		mistake := fmt.Errorf("the driver's Renew returned %d results for %d claims", len(results), len(due))
		results = slices.Repeat([]driver.Renewal{{Err: mistake}}, len(due))
	}

	var lastErr error
	l.mu.Lock()
	now := time.Now()
	for i, c := range due {
		c.checkTimeLocked(now) // an answer that comes too late revives nothing
		err := results[i].Err
		if c.state == claimHolding {
			l.outage.noteLocked(&c.failing, err, failure.IsContextError(err))
		}
		switch {
		case c.state != claimHolding:
		case errors.Is(err, ErrLost):
			c.dropLocked()
		case err != nil:
			lastErr, c.err = err, err
			c.lease.reportLocked(EventRenewalFailed, 0, err)
			if c.expires.Sub(now) <= l.ttl()*3/4 { // otherwise a later request has succeeded
				c.failures++
				s.hastenLocked(c, now.Add(failure.Backoff(c.failures, failure.OutagePause)))
			}
		default:
			c.failures, c.err = 0, nil
			c.extendLocked(now, results[i].Expires)
			s.noteAnswerLocked(now.Sub(began))
		}
	}
	l.mu.Unlock()
	if lastErr != nil {
		l.config.Logger.Debug("distlock: renewal failed, and will be retried", "error", lastErr)
	}
}
