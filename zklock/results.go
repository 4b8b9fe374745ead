package zklock

import (
	"context"
	"errors"
	"math/rand/v2"
	"path"
	"time"

	"github.com/go-zookeeper/zk"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
)

// results implements [driver.Results]. Each result is a persistent node in one of
// 256 buckets, which keep listings short.
//
// A node's version starts again when the node is created again, so the version
// alone cannot tell an expired result from its successor. Each deletion therefore
// raises the version of the bucket, which is never deleted. A writer that reads
// the bucket first, and checks its version in the write, can rely on the node's version.
type results struct{ *store }

func (s results) resultNode(key string) string {
	digest := format.Digest(key)
	return s.resultsNode() + "/" + digest[:2] + "/" + digest
}

// atServerTime calls reads with the leader's time, in Unix milliseconds. Getting the time
// takes a write, so reads also sees every earlier write. It returns ErrNoNode if no result was ever saved.
func (s results) atServerTime(current *session, reads func(now int64) error) error {
	return s.write(current, func() error {
		clock, err := s.client.Set(s.resultsNode(), nil, -1)
		if err != nil {
			return err
		}
		return reads(clock.Mtime)
	})
}

type storedResult struct {
	format.Sealed
	version int32
	left    time.Duration
}

func (s results) readResult(node string, now int64) (storedResult, error) {
	data, stat, err := s.client.Get(node)
	if err != nil {
		return storedResult{}, err
	}
	sealed, err := format.Unseal(data)
	return storedResult{sealed, stat.Version, time.Duration(stat.Mtime+sealed.Milliseconds+1-now) * time.Millisecond}, err
}

func (s results) Load(ctx context.Context, key string) (driver.Result, error) {
	var stored storedResult
	err := s.do(ctx, func(current *session) error {
		return orAbsent(s.atServerTime(current, func(now int64) (err error) {
			stored, err = s.readResult(s.resultNode(key), now)
			return err
		}))
	})
	if err != nil || stored.left <= 0 {
		return driver.Result{}, err
	}
	return driver.Result{Key: key, Value: stored.Value, Token: stored.Token}, nil
}

func (s results) Save(ctx context.Context, saved driver.Result) error {
	node := s.resultNode(saved.Key)
	data := format.Sealed{Token: saved.Token, Milliseconds: format.Milliseconds(saved.Keep), Value: saved.Value}.Bytes()
	return s.do(ctx, func(current *session) error {
		for ctx.Err() == nil {
			_, err := s.client.Create(node, data, zk.FlagPersistent, s.acl)
			if errors.Is(err, zk.ErrNoNode) {
				if err = s.makeParent(path.Dir(node)); err == nil {
					continue
				}
			} else if errors.Is(err, zk.ErrNodeExists) {
				err = s.atServerTime(current, func(now int64) error { return s.replace(node, data, saved.Token, now) })
			}
			if !isConflict(err) {
				return err
			}
		}
		return ctx.Err()
	})
}

// replace overwrites a result, unless that has a greater token and has not expired.
func (s results) replace(node string, data []byte, token, now int64) error {
	_, bucket, err := s.client.Get(path.Dir(node))
	if err != nil {
		return err
	}
	stored, err := s.readResult(node, now)
	if err != nil || stored.left > 0 && stored.Token > token {
		return err
	}
	_, err = s.client.Multi(&zk.CheckVersionRequest{Path: path.Dir(node), Version: bucket.Version},
		&zk.SetDataRequest{Path: node, Data: data, Version: stored.version})
	return err
}

func (s results) Delete(ctx context.Context, key string, token int64) error {
	node := s.resultNode(key)
	return s.do(ctx, func(current *session) error {
		return orAbsent(s.atServerTime(current, func(now int64) error {
			for ctx.Err() == nil {
				_, bucket, err := s.client.Get(path.Dir(node))
				if err != nil {
					return err
				}
				stored, err := s.readResult(node, now)
				if err != nil || stored.Token > token {
					return err
				}
				if err := s.remove(node, stored.version, bucket.Version); !isConflict(err) {
					return err
				}
			}
			return ctx.Err()
		}))
	})
}

func (s results) remove(node string, version, bucketVersion int32) error {
	_, err := s.client.Multi(&zk.SetDataRequest{Path: path.Dir(node), Version: bucketVersion}, &zk.DeleteRequest{Path: node, Version: version})
	return err
}

func (s results) Sweep(ctx context.Context) (time.Duration, error) {
	var next time.Duration
	err := s.do(ctx, func(current *session) error {
		return orAbsent(s.atServerTime(current, func(now int64) error {
			buckets, _, err := s.client.Children(s.resultsNode())
			// Sweeps that are cut short must not all stop at the same place.
			for _, i := range rand.Perm(len(buckets)) {
				if err == nil {
					err = s.sweepBucket(ctx, s.resultsNode()+"/"+buckets[i], now, &next)
				}
			}
			return err
		}))
	})
	if err != nil {
		return 0, err
	}
	return next, nil
}

// sweepBucket deletes a bucket's expired results, and lowers next to the least time that any other has left.
func (s results) sweepBucket(ctx context.Context, bucket string, now int64, next *time.Duration) error {
	children, stat, err := s.client.Children(bucket)
	if err != nil {
		return err
	}
	for version := stat.Version; len(children) > 0 && ctx.Err() == nil; children = children[1:] {
		node := bucket + "/" + children[0]
		stored, err := s.readResult(node, now)
		if err == nil && stored.left <= 0 {
			err = s.remove(node, stored.version, version)
			version++
		}
		switch {
		case errors.Is(err, format.ErrDamaged):
		case isConflict(err):
			*next = time.Millisecond
			return nil // Another Locker is changing this bucket.
		case err != nil:
			return err
		case stored.left > 0 && (*next == 0 || stored.left < *next):
			*next = stored.left
		}
	}
	return ctx.Err()
}
