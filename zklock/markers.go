package zklock

import (
	"context"
	"errors"
	"io"
	"strconv"

	"github.com/go-zookeeper/zk"

	"github.com/distlock/distlock/driver"
)

// markers implements [driver.Markers]. ZooKeeper has nothing that a restore changes, except that the zxid falls.
// The epoch is the session, so that tokens are raised for each new one, and the position is the zxid plus the offset.
type markers struct{ *store }

func (markers) Shards(context.Context) ([]string, error) { return []string{""}, nil }

func (markers) Continues(_, _ string) bool { return true }

func (s markers) Swap(ctx context.Context, _, old, next string) (driver.Evidence, error) {
	_, online := s.state()
	select {
	case <-online:
		return s.swap(ctx, old, next)
	default:
	}
	if !errors.Is(s.lastFailure(), io.EOF) {
		return driver.Evidence{}, classify(zk.ErrNoServer)
	}
	// A server that has lost data hangs up on this session until it is given up, which is too late to object.
	visitor, err := s.connectAgain(ctx)
	if err != nil {
		return driver.Evidence{}, err
	}
	s.visited.Store(true)
	defer func() { _ = visitor.Close(ctx) }() // it never fails
	return markers{visitor.(*store)}.swap(ctx, old, next)
}

func (s markers) swap(ctx context.Context, old, next string) (driver.Evidence, error) {
	var found driver.Evidence
	err := s.do(ctx, func(current *session) (err error) {
		var zxid int64
		if current.zxid.Load() == 0 || s.visited.Load() {
			if zxid, err = s.currentZxid(); err != nil {
				return err
			}
		}
		stored, err := s.graceMarker.get()
		if err == nil && stored.data == old && next != old {
			if err = s.graceMarker.replace(stored, next); errors.Is(err, zk.ErrNoNode) {
				err = s.makeParent(s.root) // the caller finds no marker, and tries again
			} else if isConflict(err) || errors.Is(err, zk.ErrNodeExists) {
				err = nil
			}
		}
		if err == nil {
			found, err = s.evidence(current, zxid)
		}
		return err
	})
	if err != nil {
		return driver.Evidence{}, err
	}
	s.visited.Store(false)
	return found, nil
}

// evidence costs a request only if the marker or the offset has changed. zxid is one that the session has seen, or 0.
func (s *store) evidence(current *session, zxid int64) (driver.Evidence, error) {
	if s.noGracePeriod {
		return driver.Evidence{}, nil
	}
	for seen := current.zxid.Load(); seen < zxid && !current.zxid.CompareAndSwap(seen, zxid); {
		seen = current.zxid.Load()
	}
	added, err := s.offset()
	if err != nil {
		return driver.Evidence{}, err
	}
	stored, err := s.graceMarker.get()
	if err == nil && s.expires(current).IsZero() {
		err = zk.ErrSessionExpired
	}
	return driver.Evidence{Epoch: strconv.FormatInt(s.client.SessionID(), 16), Marker: stored.data, Position: added.sequence(current.zxid.Load())}, err
}
