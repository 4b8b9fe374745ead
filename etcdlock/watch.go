package etcdlock

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"
)

const (
	// holderWatchDelay spares short holds the cost of watching their own key.
	holderWatchDelay = 50 * time.Millisecond
	// maxWatchedHolders bounds the number of such watches, and so their goroutines. Other holders
	// hear of a deleted key at their next renewal.
	maxWatchedHolders = 32
	// watchAttempts allows for two new streams. etcd refuses watches on a stream whose
	// login has expired. A new stream logs in, which can take two tries: see dropExpiredToken.
	watchAttempts = 3
	// failedWatchPause keeps a waiter from spinning while watches are refused.
	failedWatchPause = 200 * time.Millisecond
)

// A watch wakes a claim when one of the watched keys is deleted, or may have been.
type watch struct {
	keys  []string
	end   context.CancelFunc
	ended atomic.Bool
}

// startWatch watches keys for c, which last saw them at revision seenAt, and calls done when it stops.
// It watches from the current revision, because etcd serves a watch from an earlier revision
// in a loop that runs only ten times a second.
func startWatch(c *claim, keys []string, seenAt int64, done func()) *watch {
	s := c.store
	ctx, end := context.WithCancel(clientv3.WithRequireLeader(s.life))
	w := &watch{keys: keys, end: end}
	target, options := keys[0], []clientv3.OpOption{clientv3.WithFilterPut(), clientv3.WithCreatedNotify()}
	if len(keys) > 1 {
		target, options = c.directory, append(options, clientv3.WithPrefix())
	}
	concerns := func(event *clientv3.Event) bool { return slices.Contains(keys, string(event.Kv.Key)) }
	s.tasks.Go(func() {
		defer done()
		defer end()
		for range watchAttempts {
			stream := s.watchStream.Load()
			var err error
			// The client puts watches with equal metadata on one stream.
			onStream := metadata.AppendToOutgoingContext(ctx, "distlock-stream", strconv.FormatInt(stream, 16))
			for response := range s.client.Watch(onStream, target, options...) {
				if err = response.Err(); err != nil || slices.ContainsFunc(response.Events, concerns) {
					break
				}
				if response.Created && response.Header.Revision != seenAt {
					c.listener.Wake() // A key may have been deleted before the watch began.
				}
			}
			if err == nil || errors.Is(err, rpctypes.ErrNoLeader) {
				break
			}
			s.watchStream.CompareAndSwap(stream, rand.Int64()) // The value is random, because Lockers can share a client.
		}
		w.ended.Store(true)
		if ctx.Err() == nil {
			c.listener.Wake()
		}
	})
	return w
}

// watchAhead watches the keys that block a waiter. It returns the Recheck for the waiter's status.
func (c *claim) watchAhead(blockers []*mvccpb.KeyValue, seenAt int64) time.Duration {
	keys := make([]string, len(blockers))
	for i, kv := range blockers {
		keys[i] = string(kv.Key)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.watch == nil:
	case !slices.Equal(c.watch.keys, keys):
		c.watch.end()
	case c.watch.ended.Load():
		c.watch = nil
		return failedWatchPause
	default:
		return 0
	}
	c.watch = startWatch(c, keys, seenAt, func() {})
	return 0
}

// watchOwnKey is called at each renewal. If the last watch has ended, a new one starts only at
// the renewal after this one. Otherwise a watch that keeps failing would cause renewals without pause.
func (c *claim) watchOwnKey(seenAt int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.watch != nil && c.watch.ended.Load() {
		c.watch = nil
	} else if watched := &c.store.watchedHolders; c.watch == nil && !c.released && watched.Load() < maxWatchedHolders {
		watched.Add(1)
		c.watch = startWatch(c, []string{c.key}, seenAt, func() { watched.Add(-1) })
	}
}

// stopWatching ends the watch. If released is set, a renewal in flight starts no new one.
func (c *claim) stopWatching(released bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.watch != nil {
		c.watch.end()
	}
	c.watch, c.released = nil, released
}
