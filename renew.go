package distlock

import (
	"container/heap"
	"context"
	"errors"
	"time"

	"github.com/distlock/distlock/driver"
)

// renewLoop renews every hold of the Locker. It never ends a lease for lack of
// an answer: each claim's own timer does that.
func (l *Locker) renewLoop() {
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		select {
		case <-l.renewing.Done():
			return
		case <-l.renewSooner:
		case <-timer.C:
		}
		l.mu.Lock()
		if due := l.takeDue(); len(due) > 0 {
			l.goroutines.Go(func() { l.renew(due) })
		}
		l.renewAt = time.Time{}
		if len(l.renewals) > 0 {
			l.renewAt = l.renewals[0].due
			timer.Reset(time.Until(l.renewAt))
		}
		l.mu.Unlock()
	}
}

// takeDue returns the claims that are due, and with them those that soon will
// be. Each is due again before long, so a request that is lost, or sent to a
// server that hangs, is overtaken by another while there is still time.
func (l *Locker) takeDue() []*claim {
	now := time.Now()
	if len(l.renewals) == 0 || l.renewals[0].due.After(now) {
		return nil
	}
	var due []*claim
	for soon := now.Add(l.info.TTL / 12); len(l.renewals) > 0 && !l.renewals[0].due.After(soon); {
		c := heap.Pop(&l.renewals).(*claim)
		if c.applyClock(now); c.state == holding {
			c.woken = false
			due = append(due, c)
		}
	}
	for _, c := range due {
		l.scheduleRenewal(c, now.Add(l.info.TTL/8))
	}
	return due
}

func (l *Locker) renew(due []*claim) {
	stored := make([]driver.Claim, len(due))
	for i, c := range due {
		stored[i] = c.stored
	}
	ctx, cancel := context.WithTimeout(l.renewing, l.info.TTL/3)
	results := l.store.Renew(ctx, stored)
	cancel()

	var failure error
	l.mu.Lock()
	now := time.Now()
	for i, c := range due {
		c.applyClock(now) // an answer that comes too late revives nothing
		switch err := results[i].Err; {
		case c.state != holding:
		case errors.Is(err, ErrLost):
			c.drop()
		case err != nil:
			failure = err
			c.lease.reportLater(EventRenewalFailed, 0, err)
			if c.expires.Sub(now) <= l.info.TTL*3/4 { // or else a later request has succeeded
				c.failures++
				l.renewBy(c, now.Add(backoff(c.failures)))
			}
		default:
			c.failures = 0
			c.extend(now, results[i].Expires)
			if c.woken {
				l.renewBy(c, now)
			}
		}
	}
	l.mu.Unlock()
	if failure != nil {
		l.config.Logger.Debug("distlock: renewal failed, and will be retried", "error", failure)
	}
}

func (l *Locker) scheduleRenewal(c *claim, due time.Time) {
	c.due = due
	if c.queued < 0 {
		heap.Push(&l.renewals, c)
	} else {
		heap.Fix(&l.renewals, c.queued)
	}
	if l.renewAt.IsZero() || due.Before(l.renewAt) {
		l.renewAt = due
		signal(l.renewSooner)
	}
}

// renewBy brings a planned renewal forward.
func (l *Locker) renewBy(c *claim, latest time.Time) {
	if c.queued >= 0 && latest.Before(c.due) {
		l.scheduleRenewal(c, latest)
	}
}

func (l *Locker) unscheduleRenewal(c *claim) {
	if c.queued >= 0 {
		heap.Remove(&l.renewals, c.queued)
	}
}

// renewalQueue is a heap of holds, the most urgent first.
type renewalQueue []*claim

func (q renewalQueue) Len() int           { return len(q) }
func (q renewalQueue) Less(i, j int) bool { return q[i].due.Before(q[j].due) }

func (q renewalQueue) Swap(i, j int) {
	q[i], q[j] = q[j], q[i]
	q[i].queued, q[j].queued = i, j
}

func (q *renewalQueue) Push(item any) {
	c := item.(*claim)
	c.queued = len(*q)
	*q = append(*q, c)
}

func (q *renewalQueue) Pop() any {
	last := len(*q) - 1
	c := (*q)[last]
	(*q)[last], c.queued = nil, -1
	*q = (*q)[:last]
	return c
}
