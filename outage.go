package distlock

import (
	"context"
	"errors"
	"time"

	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/grace"
)

// An outage reports when the store stops serving a Locker, and when it serves again. The Locker's mutex guards it.
//
// It begins when a request times out, or a claim fails twice in a row: one failure is often a connection that went
// stale. It ends with an answer, once no claim is failing, so a store with one dead shard does not come and go.
type outage struct {
	locker   *Locker
	failing  map[*claim]bool // the claims whose latest request failed
	began    time.Time       // zero while the store serves
	reported chan struct{}   // closed once the latest report is over; nil before the first
}

// note records the result of a request that is for no claim, and so is not repeated.
func (o *outage) note(err error) {
	o.locker.mu.Lock()
	defer o.locker.mu.Unlock()
	o.noteLocked(nil, err, false)
}

// noteLocked records the result of a request for c.
func (o *outage) noteLocked(c *claim, err error, timedOut bool) {
	switch {
	case errors.Is(err, ErrCapacity): // the store was not asked
	case err == nil || errors.Is(err, grace.ErrPeriod) || !timedOut && !errors.Is(err, ErrUnavailable):
		delete(o.failing, c)
		if len(o.failing) == 0 && !o.began.IsZero() {
			o.reportLocked(Event{Kind: EventRecovered, Time: time.Now(), Duration: time.Since(o.began)})
			o.began = time.Time{}
		}
	default:
		if o.began.IsZero() && (timedOut || c == nil || o.failing[c]) {
			o.began = time.Now()
			o.reportLocked(Event{Kind: EventUnavailable, Time: o.began, Err: failure.AsOutage(err)})
		}
		if c != nil {
			o.failing[c] = true
		}
	}
}

// reportLocked calls the logger and the hooks in the background, since they may block, and after the earlier reports.
func (o *outage) reportLocked(event Event) {
	l := o.locker
	if l.serving.Err() != nil {
		return
	}
	earlier, done := o.reported, make(chan struct{})
	o.reported = done
	l.goroutines.Go(func() {
		defer close(done)
		if earlier != nil {
			<-earlier
		}
		if event.Kind == EventUnavailable {
			l.config.Logger.Warn("distlock: the store is unavailable", "error", event.Err)
		} else {
			l.config.Logger.Info("distlock: the store has recovered", "after", event.Duration.Round(time.Millisecond))
		}
		for _, hook := range l.config.hooks {
			hook(context.Background(), event)
		}
	})
}
