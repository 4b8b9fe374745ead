package etcdlock

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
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
	held       bool
	mayExist   bool // a put failed, but may have taken effect
	putInDoubt bool // a put was never answered, and may still arrive at any time

	deleteInDoubt bool         // a delete failed, and may still arrive at any time
	verifiedAt    atomic.Int64 // the store's count of reconnects when the key's revision was last read
	hold          format.Hold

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
		t, err := c.enqueueAndList(ctx, enqueue)
		if leaseIsGone(err) {
			s.leaser.current.CompareAndSwap(current, nil)
			// The error has no header. This read shows whether another cluster has answered.
			_, _ = s.roundTrip(ctx, nil, []clientv3.Op{clientv3.OpGet(current.tombstone)}, nil)
			continue
		} else if err != nil {
			return driver.Status{}, s.classify(err)
		}
		listed := t.replies[len(t.replies)-1].GetResponseRange().Kvs
		keys := slices.DeleteFunc(listed, isPrefixState)
		enqueue = enqueue || len(listed) > 0 && len(keys) == 0 // The directory will never be empty.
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
		}
		return c.grant(t.state)
	}
}

// grant reports the hold of a claim that had its turn when state was read. [tokens] explains the sequence.
func (c *claim) grant(state prefixState) (driver.Status, error) {
	status := driver.Status{
		Held: true, Expires: c.lease.lastConfirmed().Add(c.store.ttl), Recheck: holderWatchDelay, Evidence: state.Evidence,
	}
	switch {
	case c.mode.Shared: // It needs no sequence.
	case state.damage != nil:
		return driver.Status{}, state.damage
	case state.raised:
		status.Sequence = state.Position
	default:
		status.Sequence = c.created
	}
	c.held = true
	c.hold.Grant(status.Sequence)
	c.stopWatching(false)
	return status, nil
}

// foundRestoredKey reports whether the key is an earlier claim's, which a restore
// from a snapshot brought back. Its revision would make a token that was used before.
func (c *claim) foundRestoredKey() bool { return c.created != 0 && c.created <= c.floor }

// enqueueAndList puts the key if it may be missing, and lists the directory, in one transaction.
// Unless evenIfHeld is set, it puts the key only into an empty directory.
func (c *claim) enqueueAndList(ctx context.Context, evenIfHeld bool) (*transaction, error) {
	s := c.store
	list := []clientv3.Op{clientv3.OpGet(c.directory, clientv3.WithPrefix(), clientv3.WithKeysOnly())}
	if c.created != 0 {
		t := &transaction{steps: list, readsState: true}
		return t, s.run(ctx, t)
	}
	notWithdrawn := clientv3.Compare(clientv3.ModRevision(c.lease.tombstone), "<", s.history.newestRevision()+1)
	t := &transaction{
		conditions: []clientv3.Cmp{notWithdrawn},
		steps:      []clientv3.Op{clientv3.OpPut(c.key, c.metadata, clientv3.WithLease(c.lease.id)), list[0]},
		instead:    list, putsIn: c.directory, readsState: true,
	}
	if !evenIfHeld {
		t.conditions = append(t.conditions, clientv3.Compare(clientv3.CreateRevision(c.directory), "=", 0).WithPrefix())
	}
	err := s.run(ctx, t)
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
	if c.created == 0 && !c.mayExist {
		return false, nil
	}
	remove := clientv3.OpDelete(c.key)
	if c.putInDoubt {
		steps := []clientv3.Op{remove, clientv3.OpPut(c.lease.tombstone, "", clientv3.WithLease(c.lease.id))}
		t := &transaction{conditions: []clientv3.Cmp{c.keyUnchanged()}, steps: steps, instead: steps, putsIn: c.lease.tombstone}
		err := c.store.run(ctx, t)
		if !errors.Is(err, rpctypes.ErrNoSpace) {
			return err == nil && t.succeeded, err
		}
		c.lease.needsTombstone.Store(true) // A full etcd allows only the delete, so the sweep does the rest.
		c.lease.sweptAt.Store(-1)
	}
	t := &transaction{steps: []clientv3.Op{remove}}
	err = c.store.run(ctx, t)
	return err == nil && t.replies[0].GetResponseDeleteRange().Deleted > 0, err
}
