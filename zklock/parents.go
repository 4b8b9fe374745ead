package zklock

import (
	"errors"
	"fmt"
	"hash/maphash"
	"path"
	"strings"
	"sync/atomic"

	"github.com/go-zookeeper/zk"
)

// recentParents remembers, roughly, which parents this Locker has made.
//
// The server reaps only 10,000 empty containers a minute, so single-use names
// could pile up. A claim therefore deletes a parent that it made, unless the
// name has come back: then keeping it saves two round trips a lock.
type recentParents [4096]atomic.Uint64

var parentSeed = maphash.MakeSeed()

// add reports whether parent is new.
func (r *recentParents) add(parent string) bool {
	hash := maphash.String(parentSeed, parent)
	return r[hash%uint64(len(r))].Swap(hash) != hash
}

// makeParent makes containers, but for the nodes that results need to last.
func (s *store) makeParent(node string) error {
	create, flags := s.client.CreateContainer, int32(zk.FlagContainer)
	if strings.HasPrefix(node, s.resultsNode()) {
		create, flags = s.client.Create, zk.FlagPersistent
	}
	_, err := create(node, nil, flags, s.acl)
	if errors.Is(err, zk.ErrNoNode) {
		if err = s.makeParent(path.Dir(node)); err == nil {
			_, err = create(node, nil, flags, s.acl)
		}
	}
	if errors.Is(err, zk.ErrNodeExists) {
		return nil
	} else if err != nil {
		return fmt.Errorf("create %q: %w", node, err)
	}
	return nil
}

// deleteNode takes the parent along if it is single-use and has no other child.
func (c *claim) deleteNode() error {
	client := c.store.client
	if c.singleUse {
		if _, err := client.Multi(&zk.DeleteRequest{Path: c.node, Version: -1}, &zk.DeleteRequest{Path: c.parent, Version: -1}); !wasRefused(err) {
			return err
		}
	}
	return client.Delete(c.node, -1)
}
