package etcdlock

import (
	"context"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	// holderWatchDelay spares short holds the cost of watching their own key.
	holderWatchDelay = 50 * time.Millisecond
	// maxWatchedHolders bounds the goroutines of those watches. Other holders
	// hear of a deleted key at their next renewal.
	maxWatchedHolders = 32
	// failedWatchPause keeps a waiter from spinning while watches are refused.
	failedWatchPause = 200 * time.Millisecond
)

// A watch wakes a claim when a key is deleted, or may have been.
type watch struct {
	key   string
	end   context.CancelFunc
	ended atomic.Bool
}

// watchAhead watches the key before a waiter's, and returns its Recheck.
func (c *claim) watchAhead(key string, seenAt int64) time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.watch == nil:
	case c.watch.key != key:
		c.watch.end()
	case c.watch.ended.Load():
		c.watch = nil
		return failedWatchPause
	default:
		return 0
	}
	c.startWatch(key, seenAt, func() {})
	return 0
}

// watchOwnKey is tried at each renewal.
func (c *claim) watchOwnKey(seenAt int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.watch != nil && c.watch.ended.Load() {
		c.watch = nil
	} else if watched := &c.store.watchedHolders; c.watch == nil && !c.released && watched.Load() < maxWatchedHolders {
		watched.Add(1)
		c.startWatch(c.key, seenAt, func() { watched.Add(-1) })
	}
}

// startWatch watches from now, because etcd serves a watch from an earlier
// revision in a loop that runs only ten times a second.
func (c *claim) startWatch(key string, seenAt int64, done func()) {
	s := c.store
	ctx, end := context.WithCancel(clientv3.WithRequireLeader(s.life))
	w := &watch{key: key, end: end}
	c.watch = w
	s.tasks.Go(func() {
		defer done()
		defer end()
		for response := range s.client.Watch(ctx, key, clientv3.WithFilterPut(), clientv3.WithCreatedNotify()) {
			if len(response.Events) > 0 || response.Canceled {
				break
			}
			if response.Created && response.Header.Revision > seenAt {
				c.listener.Wake() // the key may have gone in between
			}
		}
		w.ended.Store(true)
		if ctx.Err() == nil {
			c.listener.Wake()
		}
	})
}

func (c *claim) stopWatching(forGood bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.watch != nil {
		c.watch.end()
	}
	c.watch, c.released = nil, forGood
}
