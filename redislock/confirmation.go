package redislock

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/distlock/distlock/driver"
)

// sentinelLag is how long after a promotion the other Sentinels may still name the former primary.
const sentinelLag = time.Second

var errUnconfirmed = fmt.Errorf("%w: too few Sentinels confirm that this is the primary; if that lasts, list them all in the URL, "+
	"and remove dead ones with SENTINEL RESET", driver.ErrUnavailable)

// A confirmation is one round of asking the Sentinels. A former primary that is cut off with some clients
// goes on taking writes, so a hold is valid only from when enough Sentinels last named its primary.
type confirmation struct {
	finder *primaryFinder
	began  time.Time
	change int // the finder's count of changes when it began
	done   chan struct{}
	err    error
}

// confirm returns a recent confirmation, which may still be running. Call it before the request that it is for.
func (s *store) confirm() *confirmation {
	f := s.finder
	if f == nil || s.config.NoGracePeriod {
		return nil
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if c := f.confirmed; c != nil && c.change == f.changes && time.Since(c.began) < s.config.TTL/10 {
		return c
	}
	c, primary := &confirmation{finder: f, began: time.Now(), change: f.changes, done: make(chan struct{})}, f.current
	f.confirmed = c
	if !s.tasks.Go(func() { c.finish(s.poll(primary)) }) {
		return &confirmation{err: errUnconfirmed}
	}
	return c
}

func (c *confirmation) finish(err error) {
	c.finder.mu.Lock()
	defer c.finder.mu.Unlock()
	c.err = err
	if err != nil && c.finder.confirmed == c {
		c.finder.confirmed = nil
	}
	close(c.done)
}

// poll returns nil once half of all Sentinels name primary, which leaves no majority to replace it.
// If the URL lists only some of them, one that reaches a majority speaks for the rest.
func (s *store) poll(primary string) error {
	type vote struct {
		needed int
		err    error
	}
	f := s.finder
	votes := make(chan vote, len(f.addresses))
	for _, address := range f.addresses {
		if !s.tasks.Go(func() {
			ctx, cancel := context.WithTimeout(context.Background(), s.config.Timeout)
			defer cancel()
			view, err := f.ask(ctx, address)
			if err == nil && (view.primary != primary || view.failing) {
				err = errUnconfirmed
			}
			needed := (view.sentinels + 1) / 2
			speaksForRest := err == nil && needed > 1 && len(f.addresses) < view.sentinels
			if speaksForRest && f.clients[address].CkQuorum(ctx, f.master).Err() == nil {
				needed = 1
			}
			votes <- vote{needed, err}
		}) {
			return errUnconfirmed
		}
	}
	agreed, failed := 0, errUnconfirmed
	for range f.addresses {
		if v := <-votes; isRefusal(v.err) {
			failed = fmt.Errorf("%w; a Sentinel says: %s", errUnconfirmed, v.err.Error())
		} else if v.err == nil {
			agreed++
			if agreed >= v.needed {
				return nil
			}
		}
	}
	return failed
}

// validFrom returns the time from which a hold counts, if its request was sent at that time. c may be nil.
func (c *confirmation) validFrom(ctx context.Context, sent time.Time) (time.Time, error) {
	if c == nil {
		return sent, nil
	} else if c.done == nil {
		return sent, c.err
	}
	select {
	case <-c.done:
	case <-ctx.Done():
		return sent, errors.Join(errUnconfirmed, ctx.Err())
	}
	c.finder.mu.Lock()
	defer c.finder.mu.Unlock()
	switch {
	case c.change != c.finder.changes: // the request may have gone to either primary
		return sent, errUnconfirmed
	case c.began.Before(sent):
		return c.began, c.err
	}
	return sent, c.err
}
