package zklock

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/go-zookeeper/zk"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/tasks"
	"github.com/distlock/distlock/internal/turn"
)

// holderWatchDelay spares short holds the cost of watching their own node.
const holderWatchDelay = 50 * time.Millisecond

// lastNumber is a little below 2^31, where ZooKeeper's node numbers wrap or stop rising.
// After it, no claim joins a queue until the queue has emptied and its parent is deleted.
var lastNumber int64 = 1<<31 - 1<<24

var errNumbersUsedUp = errors.New("this name's node numbers are used up, and start again once its queue has emptied")

// A claim is one ephemeral sequential node. The lowest number under a parent holds the lock.
type claim struct {
	store *store
	// The node is at parent/namePrefix, followed by its number.
	parent, namePrefix string
	metadata           string
	mode               driver.Mode
	listener           driver.Listener
	held               bool
	ticket             tasks.Ticket
	gone               atomic.Bool // a renewal found no node
	hold               format.Hold

	// busy guards the fields below. The goroutine that holds it may
	// outlive its call. session, node, zxid and sequence no longer change once the claim holds the lock.
	busy           tasks.Mutex
	session        *session
	node           string          // the path of the claim's node, or empty if none is known to exist
	zxid, sequence int64           // of the grant
	watching       []string        // the nodes ahead that the claim waits for
	listedOn       <-chan struct{} // identifies the connection on which it found them
	createUnknown  bool            // a create was not answered, so a node may exist
	emptyParent    bool            // the claim made the parent; the server never removes one that has had no child
	singleUse      bool            // the claim made the parent, and the Locker had not made it before
}

// serialize runs steps after the steps of any earlier call, which go on when that call's context ends.
func (c *claim) serialize(ctx context.Context, steps func(*session) error) error {
	if err := c.busy.Lock(ctx); err != nil { // This wait keeps goroutines from piling up behind one that hangs.
		return classify(err)
	}
	c.busy.Unlock()
	return c.store.do(ctx, func(current *session) error {
		if err := c.busy.Lock(ctx); err != nil {
			return err
		}
		defer c.busy.Unlock()
		if err := ctx.Err(); err != nil {
			return err // A later call, such as Release, may have run already.
		}
		return steps(current)
	})
}

func (c *claim) Try(ctx context.Context, wait bool) (driver.Status, error) {
	const overhead = len("/") + digits + 4 // the node's number, and the four bytes that give the path's length
	if !c.store.paths.Enter(&c.ticket, len(c.parent)+len(c.namePrefix)+overhead, wait, c.listener) {
		return driver.Status{}, fmt.Errorf("%w: the paths of this Locker's nodes fill %d bytes; "+
			"use more Lockers, or raise jute.maxbuffer and max_path_bytes", driver.ErrCapacity, c.store.paths.Limit)
	}
	var status driver.Status
	err := c.serialize(ctx, func(current *session) (err error) {
		for ctx.Err() == nil {
			// ErrNoNode means that the parent, the claim's node or the node ahead of it has just gone.
			if status, err = c.advance(current, wait); !errors.Is(err, zk.ErrNoNode) {
				return err
			}
		}
		return ctx.Err()
	})
	if err != nil {
		return driver.Status{}, err
	}
	c.held = status.Held
	if c.held && c.mode.Shared {
		c.hold.Grant(0)
	} else if c.held {
		c.hold.Grant(status.Sequence)
	}
	return status, nil
}

// advance puts the claim in the queue, and either reports the grant or watches the nodes that block it.
func (c *claim) advance(current *session, wait bool) (driver.Status, error) {
	s := c.store
	if err := s.checkTimeout(); err != nil {
		return driver.Status{}, err
	}
	parent, err := c.enqueue(current)
	if err != nil {
		return driver.Status{}, err
	}
	if time.Until(s.expires(current)) < s.ttl*5/6 {
		if err := s.barrier(current); err != nil {
			return driver.Status{}, err
		}
	}
	if parent != nil && parent.NumChildren == 1 {
		return c.grant(current, parent.Pzxid)
	}
	_, online := s.state()
	if c.listedOn == online && s.watches.areQuiet(c.watching, c.listener) {
		return driver.Status{}, nil // The waiters share the barrier above as their heartbeat.
	}
	siblings, parent, err := s.client.Children(c.parent)
	if err == nil && parent.DataLength == 0 {
		s.parents.add(c.parent)
	} else if orAbsent(err) != nil {
		return driver.Status{}, err
	}
	present, ahead := position(siblings, path.Base(c.node))
	if !present {
		c.node = ""
		return driver.Status{}, zk.ErrNoNode
	}
	blockers := turn.Blockers(c.mode, ahead, modeOf)
	if len(blockers) == 0 {
		return c.grant(current, parent.Pzxid)
	} else if !wait {
		return driver.Status{}, nil
	}
	if err = c.watchAhead(blockers); err == nil {
		c.listedOn = online
	}
	return driver.Status{}, err
}

// grant reports the hold of a claim that had its turn when the parent's Pzxid was zxid.
// Between two holders a child is deleted, which raises the Pzxid, and the offset never falls.
func (c *claim) grant(current *session, zxid int64) (driver.Status, error) {
	s := c.store
	latest, err := s.offset()
	if err == nil && latest.zxid > zxid {
		// If the node was deleted before that raise, the next holder could get the same sequence.
		_, _, err = s.client.Get(c.node)
	}
	var found driver.Evidence
	if err == nil {
		found, err = s.evidence(current, zxid)
	}
	if err != nil {
		return driver.Status{}, err
	}
	c.zxid, c.sequence = zxid, latest.sequence(zxid)
	c.stopWatching()
	s.addHolder(c)
	return driver.Status{Held: true, Sequence: c.sequence, Expires: s.expires(current), Recheck: holderWatchDelay, Evidence: found}, nil
}

func (c *claim) watchAhead(blockers []string) error {
	for i := range blockers {
		blockers[i] = c.parent + "/" + blockers[i]
	}
	if !slices.Equal(c.watching, blockers) {
		c.stopWatching()
		c.watching = blockers
	}
	for _, node := range c.watching {
		if err := c.store.watches.add(c.store.client, node, c.listener); err != nil {
			return err
		}
	}
	return nil
}

func (c *claim) stopWatching() {
	for _, node := range c.watching {
		c.store.watches.remove(node, c.listener)
	}
	c.watching, c.listedOn = nil, nil
}

// enqueue makes sure that the claim has exactly one node in the current session.
// If it has just made the node, it may return the parent's Stat of that moment.
func (c *claim) enqueue(current *session) (parent *zk.Stat, err error) {
	s := c.store
	if c.session != current {
		c.session, c.node = current, ""
	}
	if err := c.resolveCreate(current); err != nil {
		return nil, err
	}
	if c.node == "" {
		c.stopWatching()
		var node string
		err := s.write(current, func() (err error) {
			node, parent, err = c.createNode()
			return err
		})
		if errors.Is(err, zk.ErrNoNode) {
			c.emptyParent, c.singleUse = true, c.singleUse || s.parents.add(c.parent)
			if err := s.makeParent(c.parent); err != nil {
				return nil, err
			}
		}
		if err != nil {
			c.createUnknown = !wasRefused(err)
			return nil, err
		}
		c.node, c.emptyParent = node, false
	}
	number, err := strconv.ParseInt(strings.TrimPrefix(path.Base(c.node), c.namePrefix), 10, 64)
	if err != nil || number < 0 || number > lastNumber {
		c.emptyParent = true
		return nil, cmp.Or(c.remove(current), errNumbersUsedUp)
	}
	return parent, nil
}

// createNode also returns the parent's Stat if it can, which spares a lone claim the listing.
// A Multi gives a Stat only for setting a node's data, so the parent must be known to have none.
func (c *claim) createNode() (string, *zk.Stat, error) {
	s, known := c.store, c.store.parents.has(c.parent)
	operations := []any{&zk.CreateRequest{
		Path: c.parent + "/" + c.namePrefix, Data: []byte(c.metadata), Acl: s.acl, Flags: zk.FlagEphemeralSequential,
	}}
	if known && s.setsParents.Load() {
		operations = append(operations, &zk.SetDataRequest{Path: c.parent, Version: -1})
	}
	replies, err := s.commit(known && c.fitsInBatch(), operations...)
	if len(replies) > 1 && errors.Is(replies[1].Error, zk.ErrNoAuth) {
		s.setsParents.Store(false)
		return c.createNode()
	} else if err != nil {
		return "", nil, err
	}
	return replies[0].String, replies[len(replies)-1].Stat, nil
}

func (c *claim) fitsInBatch() bool {
	return 2*len(c.parent)+len(c.namePrefix)+len(c.metadata) <= maxBatchedBytes
}

// resolveCreate finds out whether a create that was never answered made a node.
func (c *claim) resolveCreate(current *session) error {
	if !c.createUnknown {
		return nil
	}
	s := c.store
	if err := s.barrier(current); err != nil {
		return err
	}
	siblings, _, err := s.client.Children(c.parent)
	if orAbsent(err) != nil {
		return err
	}
	for _, sibling := range siblings {
		if !strings.HasPrefix(sibling, c.namePrefix) {
			continue
		}
		exists, stat, err := s.client.Exists(c.parent + "/" + sibling)
		if err != nil {
			return err
		}
		// A node of an expired session does not count, because the server is about to delete it.
		if exists && stat.EphemeralOwner == s.client.SessionID() {
			c.node = c.parent + "/" + sibling
		}
	}
	if s.expires(current).IsZero() {
		return zk.ErrSessionExpired
	}
	c.createUnknown = false
	return nil
}

func (c *claim) Release(ctx context.Context) (err error) {
	defer func() {
		if err == nil || errors.Is(err, driver.ErrLost) {
			c.store.paths.Leave(&c.ticket)
			c.store.removeHolder(c)
		}
	}()
	if c.busy.TryLock() {
		untouched := c.node == "" && !c.createUnknown && !c.emptyParent && c.watching == nil
		c.busy.Unlock()
		if untouched {
			return nil // There is nothing to delete, so this works without a connection.
		}
	}
	return c.serialize(ctx, c.remove)
}

// remove leaves nothing of the claim in the store.
func (c *claim) remove(current *session) error {
	s := c.store
	c.stopWatching()
	if err := c.resolveCreate(current); err != nil {
		return err
	}
	if c.node != "" {
		err := s.write(current, c.deleteNode)
		if orAbsent(err) != nil {
			return err
		}
		s.watches.remove(c.node, c.listener)
		if c.held && err != nil {
			return driver.ErrLost
		} else if !c.held {
			c.node = ""
		}
	}
	if c.emptyParent {
		if err := s.client.Delete(c.parent, -1); err != nil && !wasRefused(err) {
			return err
		}
	}
	return nil
}

// deleteNode also deletes the parent, if that is single-use and has no other child.
func (c *claim) deleteNode() error {
	node := &zk.DeleteRequest{Path: c.node, Version: -1}
	if c.singleUse {
		if _, err := c.store.commit(false, node, &zk.DeleteRequest{Path: c.parent, Version: -1}); !wasRefused(err) {
			return err
		}
	}
	_, err := c.store.commit(c.fitsInBatch(), node)
	return err
}
