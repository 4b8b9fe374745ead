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
// stale. It ends with an answer, once no claim or watch is failing, so a store with one dead shard does not come and go.
type outage struct {
	locker   *Locker
	failing  int           // the claims and watches whose latest request failed
	began    time.Time     // zero while the store serves
	reported chan struct{} // closed once the latest report is over; nil before the first
}

// note records the result of a request that is for no claim. Its first failure begins an outage.
func (o *outage) note(failing *bool, err error) {
	o.locker.mu.Lock()
	defer o.locker.mu.Unlock()
	o.noteLocked(failing, err, errors.Is(err, ErrUnavailable))
}

// noteLocked records the result of a request. failing belongs to its sender, who must in the end call forget.
func (o *outage) noteLocked(failing *bool, err error, timedOut bool) {
	switch {
	case errors.Is(err, ErrCapacity): // the store was not asked
	case err == nil || errors.Is(err, grace.ErrPeriod) || !timedOut && !errors.Is(err, ErrUnavailable):
		o.forgetLocked(failing)
		if o.failing == 0 && !o.began.IsZero() {
			o.reportLocked(Event{Kind: EventRecovered, Time: time.Now(), Duration: time.Since(o.began)})
			o.began = time.Time{}
		}
	default:
		if o.began.IsZero() && (timedOut || *failing) {
			o.began = time.Now()
			o.reportLocked(Event{Kind: EventUnavailable, Time: o.began, Err: failure.AsOutage(err)})
		}
		if !*failing {
			*failing = true
			o.failing++
		}
	}
}

func (o *outage) forget(failing *bool) {
	o.locker.mu.Lock()
	defer o.locker.mu.Unlock()
	o.forgetLocked(failing)
}

func (o *outage) forgetLocked(failing *bool) {
	if *failing {
		*failing = false
		o.failing--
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
