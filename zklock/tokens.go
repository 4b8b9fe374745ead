package zklock

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/go-zookeeper/zk"

	"github.com/distlock/distlock/driver"
)

// tokens implements [driver.Tokens].
type tokens struct{ *store }

// An offset is what raises have added to the zxids, which cannot be set. It never falls.
// The zero value stands for a prefix whose tokens were never raised.
type offset struct {
	content
	value int64
}

// sequence returns the sequence of a grant at zxid. A grant from before the raise counts as one at the raise.
func (o offset) sequence(zxid int64) int64 { return max(zxid, o.zxid) + o.value }

// offset returns one that is at least as new as every reply so far.
func (s *store) offset() (offset, error) {
	stored, err := s.offsetNode.get()
	if err != nil || stored.zxid == 0 {
		return offset{}, err
	}
	value, err := strconv.ParseUint(stored.data, 10, 57)
	if err != nil {
		return offset{}, refusal{fmt.Errorf("%q does not hold a token offset: "+
			"delete it, and raise tokens above the greatest one in use", s.offsetNode.node)}
	}
	return offset{stored, int64(value)}, nil
}

// A raise asks for sequences greater than above. zxid is a recent one.
type raise struct{ above, zxid int64 }

func (s tokens) Raise(ctx context.Context, above int64) (int64, error) {
	return s.raise(ctx, above, nil)
}

func (s tokens) RaiseName(ctx context.Context, held driver.Claim, above int64) (err error) {
	if holder := held.(*claim); holder.sequence < above {
		_, err = s.raise(ctx, above, holder)
	}
	return err
}

func (s tokens) raise(ctx context.Context, above int64, holder *claim) (int64, error) {
	var highest int64
	err := s.do(ctx, func(current *session) (err error) {
		for ctx.Err() == nil {
			highest, err = s.tryRaise(ctx, above, holder)
			if s.expires(current).IsZero() {
				return zk.ErrSessionExpired // The ensemble may have been restored, and its zxid with it.
			} else if !isConflict(err) && !errors.Is(err, zk.ErrNodeExists) {
				return err
			}
		}
		return ctx.Err()
	})
	if err != nil {
		return 0, err
	}
	return highest, nil
}

func (s tokens) tryRaise(ctx context.Context, above int64, holder *claim) (highest int64, err error) {
	r := raise{above: above}
	if holder != nil {
		r.zxid = holder.zxid
	} else if r.zxid, err = s.currentZxid(); err != nil {
		return 0, err
	}
	if above > 0 {
		if _, err := s.sharedRaise(ctx, r); err != nil || holder != nil {
			return 0, err
		}
	}
	latest, err := s.offset()
	return latest.sequence(r.zxid), err
}

// currentZxid returns the zxid of a write that leaves nothing behind.
func (s *store) currentZxid() (int64, error) {
	node := s.root + "/!zxid"
	replies, err := s.client.Multi(&zk.CreateRequest{Path: node, Acl: s.acl},
		&zk.SetDataRequest{Path: node, Version: -1}, &zk.DeleteRequest{Path: node, Version: -1})
	switch {
	case errors.Is(err, zk.ErrNoNode):
		if err := s.makeParent(s.root); err != nil {
			return 0, err
		}
		return s.currentZxid()
	case errors.Is(err, zk.ErrNodeExists):
		return 0, refusal{fmt.Errorf("the node %q is in the way: delete it", node)}
	case err != nil:
		return 0, fmt.Errorf("create %q: %w", node, err)
	}
	return replies[1].Stat.Mzxid, nil
}

func (s *store) sendRaises(_ context.Context, raises []raise) (struct{}, error) {
	old, err := s.offset()
	// It is not enough that the current zxid is high, because a waiter's turn may have come at an earlier one.
	if err == nil && slices.ContainsFunc(raises, func(r raise) bool { return old.sequence(0) <= r.above }) {
		value := old.value
		for _, r := range raises {
			value = max(value, r.above-max(r.zxid, old.zxid)) // The write's own zxid is greater than both.
		}
		err = s.offsetNode.replace(old.content, strconv.FormatInt(value, 10))
	}
	return struct{}{}, err
}
