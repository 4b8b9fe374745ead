package zklock

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"

	"github.com/go-zookeeper/zk"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/listing"
	"github.com/distlock/distlock/internal/turn"
)

// An inspector implements [driver.Inspector].
type inspector struct{ *store }

// currentChildren lists the children of parent, after a follower has caught up with the leader.
func (s inspector) currentChildren(ctx context.Context, parent string) ([]string, error) {
	var children []string
	err := s.do(ctx, func(*session) (err error) {
		if _, err = s.client.Sync(parent); err == nil {
			children, _, err = s.client.Children(parent)
		}
		return orAbsent(err)
	})
	if err != nil {
		return nil, err
	}
	return children, nil
}

func (s inspector) Inspect(ctx context.Context, name string) ([]driver.Claimant, error) {
	parent, err := s.parent(driver.Request{Name: name})
	if err != nil {
		return nil, err
	}
	children, err := s.currentChildren(ctx, parent)
	if err != nil {
		return nil, err
	}
	var queue []driver.Claimant
	for _, child := range inOrder(children) {
		claimant, found, err := s.readClaimant(ctx, parent, child)
		if err != nil {
			return nil, err
		} else if found {
			queue = append(queue, claimant)
		}
	}
	turn.MarkHolders(queue)
	return queue, nil
}

// maxKnownHolders is the size at which a store's knownHolders is emptied.
const maxKnownHolders = 4096

// readClaimant reads a holder's node only until it has its grant, after which it never changes.
// Otherwise each poll of a Watch would cost a request for every reader.
func (s inspector) readClaimant(ctx context.Context, parent, child string) (_ driver.Claimant, found bool, _ error) {
	node := parent + "/" + child
	if known, found := s.knownHolders.Load(node); found {
		return known.(driver.Claimant), true, nil
	}
	var data []byte
	var stat *zk.Stat
	err := s.do(ctx, func(*session) (err error) {
		data, stat, err = s.client.Get(node)
		return err
	})
	if err != nil {
		return driver.Claimant{}, false, orAbsent(err)
	}
	claimant := format.ReadMetadata(data)
	claimant.Mode = modeOf(child)
	if stat.EphemeralOwner != 0 {
		claimant.ID = fmt.Sprint(stat.Czxid, " ", child) // The name alone is not unique, because numbers start again under a new parent.
	}
	if !claimant.HeldSince.IsZero() {
		added := s.holdersAdded.Add(1)
		if added%maxKnownHolders == 0 {
			s.knownHolders.Clear()
		}
		s.knownHolders.Store(node, claimant)
	}
	return claimant, true, nil
}

// List gets all names in one request, since ZooKeeper cannot give children in pages.
func (s inspector) List(ctx context.Context, prefix string) iter.Seq2[driver.Line, error] {
	return listing.Lines(ctx, s, func(page func([]string) bool) error {
		if s.verbatim {
			return listing.ErrNoPrefix
		}
		segments, err := s.currentChildren(ctx, s.root)
		var names []string
		for _, segment := range slices.Sorted(slices.Values(segments)) {
			if name, ours := format.Unescape(segment); ours && strings.HasPrefix(name, prefix) {
				names = append(names, name)
			}
		}
		page(names)
		return err
	})
}

func (s inspector) Break(ctx context.Context, name string, holder driver.Claimant) error {
	parent, err := s.parent(driver.Request{Name: name})
	if err != nil {
		return err
	}
	_, child, ephemeral := strings.Cut(holder.ID, " ")
	if !ephemeral {
		return fmt.Errorf("%w: the first node under this name is not ephemeral, so it may be data; "+
			"if it is not, delete it with zkCli", errors.ErrUnsupported)
	}
	return s.do(ctx, func(*session) error {
		_, stat, err := s.client.Get(parent + "/" + child)
		if err == nil && fmt.Sprint(stat.Czxid, " ", child) != holder.ID {
			return driver.ErrLost
		} else if err == nil {
			err = s.client.Delete(parent+"/"+child, -1)
		}
		if errors.Is(err, zk.ErrNoNode) {
			return driver.ErrLost
		}
		return err
	})
}
