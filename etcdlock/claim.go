package etcdlock

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/turn"
)

// A claim is one key in its name's directory. The keys there form a queue, in the order of their creation.
type claim struct {
	store               *store
	directory, metadata string
	mode                driver.Mode
	listener            driver.Listener

	// Only Try writes these fields, so Renew can read them once the claim holds.
	lease      *lease
	key        string
	created    int64 // the revision that created the key, or 0 if the key is not known to exist
	floor      int64 // a key created at or before this revision is not this claim's
	sequence   int64
	evidence   driver.Evidence
	held       bool
	mayExist   bool // a put failed, but may have taken effect
	putInDoubt bool // a put was never answered, and may still arrive at any time

	deleteInDoubt bool         // a delete failed, and may still arrive at any time
	verifiedAt    atomic.Int64 // the store's count of reconnects when the key's revision was last read
	recorded      atomic.Bool  // the sequence is in the key's metadata, or on its way there

	mu       sync.Mutex // guards the fields below
	watch    *watch
	released bool
}

func (c *claim) Try(ctx context.Context, wait bool) (driver.Status, error) {
	s := c.store
	enqueue := wait || c.mode.Shared // Only its place in the queue shows whether a shared claim fits.
	for {
		if err := s.history.checkOneCluster(); err != nil {
			return driver.Status{}, err
		}
		if c.foundRestoredKey() {
			if _, err := c.giveUpKey(ctx); err != nil {
				return driver.Status{}, err
			}
			c.lease, c.key, c.created, c.putInDoubt, c.mayExist = nil, "", 0, false, false
		}
		current, err := s.leaser.fresh(ctx)
		if err != nil {
			return driver.Status{}, err
		}
		if current != c.lease { // Any earlier lease is gone with its keys, and a late put on it would fail.
			s.keys.giveBack(c.key, false)
			c.lease, c.key, c.floor = current, s.keys.take(c.directory, current.id, c.mode), s.history.newestRevision()
			c.created, c.putInDoubt, c.mayExist = 0, false, false
		}
		c.verifiedAt.Store(s.reconnects.Load())
		var t *transaction
		held, err := c.holdsByMirror(ctx)
		if held {
			return c.grant(), nil
		} else if err == nil {
			t, err = c.enqueueAndList(ctx, enqueue)
		}
		if leaseIsGone(err) {
			s.leaser.current.CompareAndSwap(current, nil)
			// The error has no header. This read shows whether another cluster has answered.
			_, _ = s.roundTrip(ctx, clientv3.OpTxn(nil, []clientv3.Op{clientv3.OpGet(current.tombstone)}, nil))
			continue
		} else if err != nil {
			return driver.Status{}, s.classify(err)
		}
		listed, state := len(t.read(0).Kvs), t.read(1)
		keys := slices.DeleteFunc(t.read(0).Kvs, isPrefixState)
		enqueue = enqueue || listed > 0 && len(keys) == 0 // The directory will never be empty.
		var offset []*mvccpb.KeyValue
		offset, c.evidence = s.prefixState(t, state.GetKvs())
		created, ahead := position(keys, c.key)
		if created != c.created {
			c.floor, c.created = max(c.floor, c.created), created
		}
		switch blockers := turn.Blockers(c.mode, ahead, modeOf); {
		case c.foundRestoredKey(), s.history.checkOneCluster() != nil:
			continue // The top of the loop handles both cases.
		case c.created == 0 && (enqueue || len(keys) == 0):
			continue // The key was deleted, or another claim's write to the tombstone cancelled the put.
		case c.created == 0, len(blockers) > 0 && !wait:
			return driver.Status{}, nil
		case len(blockers) > 0:
			return driver.Status{Recheck: c.watchAhead(blockers, t.seenAt)}, nil
		case state == nil:
			continue // The transaction had no room to read the offset.
		case c.mode.Shared: // It needs no sequence.
			c.startMirror(ahead)
		case len(offset) == 0:
			c.sequence = c.created
		default:
			added, err := s.readOffset(offset)
			if err != nil {
				return driver.Status{}, err
			}
			c.sequence = t.revision + added
		}
		return c.grant(), nil
	}
}

func (c *claim) grant() driver.Status {
	c.held = true
	c.stopWatching(false)
	return driver.Status{Held: true, Sequence: c.sequence, Expires: c.lease.lastConfirmed().Add(c.store.ttl), Recheck: holderWatchDelay, Evidence: c.evidence}
}

// foundRestoredKey reports whether the key is an earlier claim's, which a restore
// from a snapshot brought back. Its revision would make a token that was used before.
func (c *claim) foundRestoredKey() bool { return c.created != 0 && c.created <= c.floor }

// enqueueAndList puts the key if it may be missing, lists the directory and reads the offset, in one transaction.
// Unless evenIfHeld is set, it puts the key only into an empty directory.
func (c *claim) enqueueAndList(ctx context.Context, evenIfHeld bool) (*transaction, error) {
	s := c.store
	reads := []clientv3.Op{clientv3.OpGet(c.directory, clientv3.WithPrefix(), clientv3.WithKeysOnly()), s.readPrefixState()}
	if c.created != 0 {
		t := &transaction{op: clientv3.OpTxn(nil, reads, nil)}
		return t, s.run(ctx, t)
	}
	var conditions []clientv3.Cmp
	if !evenIfHeld {
		conditions = append(conditions, clientv3.Compare(clientv3.CreateRevision(c.directory), "=", 0).WithPrefix())
	}
	t, err := c.put(ctx, conditions, reads, reads)
	if errors.Is(err, rpctypes.ErrTooManyOps) { // With --max-txn-ops=2, the last read has to wait for the next transaction.
		return c.put(ctx, conditions, reads[:1], reads)
	}
	return t, err
}

// put puts the key and runs after, if the conditions hold and the tombstone has not been written meanwhile. Otherwise it runs instead.
func (c *claim) put(ctx context.Context, conditions []clientv3.Cmp, after, instead []clientv3.Op) (*transaction, error) {
	conditions = append(conditions, clientv3.Compare(clientv3.ModRevision(c.lease.tombstone), "<", c.store.history.newestRevision()+1))
	steps := append([]clientv3.Op{clientv3.OpPut(c.key, c.metadata, clientv3.WithLease(c.lease.id))}, after...)
	t := &transaction{op: clientv3.OpTxn(conditions, steps, instead), putsIn: c.directory}
	err := c.store.run(ctx, t)
	if err != nil && !wasRefused(err) {
		c.mayExist, c.putInDoubt = true, c.putInDoubt || !hitSizeLimit(err)
	}
	return t, err
}

// position returns the revision that created key, or 0 if key is absent, and the keys ahead of it in the queue.
// It overwrites the elements of keys.
func position(keys []*mvccpb.KeyValue, key string) (created int64, ahead []*mvccpb.KeyValue) {
	own := slices.IndexFunc(keys, func(kv *mvccpb.KeyValue) bool { return string(kv.Key) == key })
	if own < 0 {
		return 0, nil
	}
	created = keys[own].CreateRevision
	ahead = slices.DeleteFunc(keys, func(kv *mvccpb.KeyValue) bool { return kv.CreateRevision >= created })
	slices.SortFunc(ahead, func(a, b *mvccpb.KeyValue) int { return cmp.Compare(a.CreateRevision, b.CreateRevision) })
	return created, ahead
}

// keyUnchanged returns a condition that is true while the key has not been deleted since the claim saw it.
func (c *claim) keyUnchanged() clientv3.Cmp {
	return clientv3.Compare(clientv3.CreateRevision(c.key), "=", c.created)
}

func (c *claim) Release(ctx context.Context) error {
	c.stopWatching(true)
	wasThere, err := c.giveUpKey(ctx)
	if err == nil && c.held && !wasThere {
		return driver.ErrLost
	}
	return err
}

// giveUpKey deletes the key and returns it to the pool.
func (c *claim) giveUpKey(ctx context.Context) (wasThere bool, err error) {
	if wasThere, err = c.deleteKey(ctx); err != nil && !leaseIsGone(err) {
		c.deleteInDoubt = true
		return false, c.store.classify(err)
	}
	c.store.keys.giveBack(c.key, c.mayExist || c.deleteInDoubt)
	return wasThere, nil
}

// deleteKey also writes the tombstone if a put is in doubt, so that the put cannot bring the key back.
func (c *claim) deleteKey(ctx context.Context) (wasThere bool, err error) {
	t := &transaction{op: clientv3.OpDelete(c.key)}
	if c.putInDoubt {
		steps := []clientv3.Op{t.op, clientv3.OpPut(c.lease.tombstone, "", clientv3.WithLease(c.lease.id))}
		t.op, t.putsIn = clientv3.OpTxn([]clientv3.Cmp{c.keyUnchanged()}, steps, steps), c.lease.tombstone
	} else if c.created == 0 && !c.mayExist {
		return false, nil
	}
	err = c.store.run(ctx, t)
	if c.putInDoubt && errors.Is(err, rpctypes.ErrNoSpace) { // A full etcd allows only the delete, so the sweep does the rest.
		c.lease.needsTombstone.Store(true)
		c.lease.sweptAt.Store(-1)
		t = &transaction{op: clientv3.OpDelete(c.key)}
		err = c.store.run(ctx, t)
	}
	if err != nil {
		return false, err
	}
	return t.reply.GetSucceeded() || t.deleted > 0, nil
}

// verify returns ErrLost if the nth part of the reply to checkKeys shows that the hold is gone.
// reconnects is the store's count from before that request was sent.
func (c *claim) verify(reply *pb.TxnResponse, n int, reconnects int64) error {
	if !reply.Succeeded {
		if created, _ := position(reply.Responses[n].GetResponseRange().Kvs, c.key); created != c.created {
			return driver.ErrLost
		}
	}
	c.verifiedAt.Store(reconnects)
	c.watchOwnKey(reply.Header.Revision)
	return nil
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
