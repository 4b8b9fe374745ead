package zklock

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/go-zookeeper/zk"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/note"
)

// watchWorkers is how many watches a renewal sets at once.
const watchWorkers = 16

// Renew costs one request however many locks are held. Each holder's node has
// a watch, whose event would arrive before the barrier's reply.
func (s *store) Renew(ctx context.Context, claims []driver.Claim) []driver.Renewal {
	drop := s.dropper()
	_, online := s.state()
	err := s.do(ctx, s.barrier)
	if errors.Is(err, context.DeadlineExceeded) {
		select {
		case <-online:
			drop() // the client would give this server longer than the hold has left
		default:
		}
	}
	if err == nil {
		_ = s.do(ctx, func(*session) error { s.watchHolders(ctx, claims); return nil }) // each claim shows how far it got
	}

	results := make([]driver.Renewal, len(claims))
	for i, stored := range claims {
		c := stored.(*claim)
		results[i].Expires = s.expires(c.session)
		switch {
		case results[i].Expires.IsZero() || c.gone.Load():
			results[i].Err = driver.ErrLost
		case err != nil:
			results[i].Err = err
		case !s.watches.standing(c.node):
			results[i].Err = driver.ErrUnavailable
		}
	}
	return results
}

func (s *store) watchHolders(ctx context.Context, claims []driver.Claim) {
	var unwatched []*claim
	for _, stored := range claims {
		if c := stored.(*claim); !s.watches.standing(c.node) {
			unwatched = append(unwatched, c)
		}
	}
	var (
		taken   atomic.Int64
		workers sync.WaitGroup
	)
	for range min(len(unwatched), watchWorkers) {
		workers.Go(func() {
			for n := taken.Add(1); n <= int64(len(unwatched)) && ctx.Err() == nil; n = taken.Add(1) {
				c := unwatched[n-1]
				if sequence := c.unnoted.Swap(0); sequence != 0 {
					_, _ = s.client.Set(c.node, []byte(note.WithSequence(string(c.note), sequence)), -1) // only operators would miss it
				}
				if err := s.watch(c.node, c.listener); err != nil {
					s.watches.leave(c.node, c.listener)
					c.gone.CompareAndSwap(false, errors.Is(err, zk.ErrNoNode))
				}
			}
		})
	}
	workers.Wait()
}
