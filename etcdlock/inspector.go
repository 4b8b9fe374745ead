package etcdlock

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/listing"
	"github.com/distlock/distlock/internal/turn"
)

const pageKeys = 500

// An inspector implements [driver.Inspector].
type inspector struct{ *store }

func (s inspector) Inspect(ctx context.Context, name string) ([]driver.Claimant, error) {
	directory, err := s.directory(driver.Request{Name: name})
	if err != nil {
		return nil, err
	}
	inOrder := clientv3.WithSort(clientv3.SortByCreateRevision, clientv3.SortAscend)
	found, err := s.client.Get(ctx, directory, clientv3.WithPrefix(), inOrder)
	if err != nil {
		return nil, s.classify(err)
	}
	found.Kvs = slices.DeleteFunc(found.Kvs, isPrefixState)
	queue := make([]driver.Claimant, len(found.Kvs))
	for i, kv := range found.Kvs {
		queue[i] = format.ReadMetadata(kv.Value)
		queue[i].Mode = modeOf(kv)
		if kv.Lease != 0 {
			queue[i].ID = fmt.Sprint(kv.CreateRevision, " ", string(kv.Key)) // Later claims reuse the key, so it alone is no ID.
		}
	}
	turn.MarkHolders(queue)
	if len(queue) > 0 && !queue[0].Foreign && !queue[0].Shared && queue[0].Sequence == 0 {
		// After a raise, only the holder knows its sequence, and records it when it renews.
		state, err := s.readState(ctx)
		if err != nil {
			return nil, err
		} else if !state.raised {
			queue[0].Sequence = found.Kvs[0].CreateRevision
		}
	}
	return queue, nil
}

func (s inspector) List(ctx context.Context, prefix string) iter.Seq2[driver.Line, error] {
	return listing.Lines(ctx, s, func(page func([]string) bool) error {
		if s.root == "" {
			return listing.ErrNoPrefix
		}
		// The reserved keys sort before "%", and no escaped name does.
		from, end := s.root+cmp.Or(format.Escape(prefix), "%"), clientv3.GetPrefixRangeEnd(s.root+format.Escape(prefix))
		for {
			found, err := s.client.Get(ctx, from, clientv3.WithRange(end), clientv3.WithKeysOnly(), clientv3.WithLimit(pageKeys))
			if err != nil {
				return s.classify(err)
			}
			var names []string
			for _, kv := range found.Kvs {
				from = string(kv.Key) + "\x00"
				segment, _, _ := strings.Cut(string(kv.Key[len(s.root):]), "/")
				if name, ours := format.Unescape(segment); ours {
					names = append(names, name)
				}
			}
			if !page(names) || !found.More {
				return nil
			}
		}
	})
}

func (s inspector) Break(ctx context.Context, _ string, holder driver.Claimant) error {
	var created int64
	if _, err := fmt.Sscan(holder.ID, &created); err != nil {
		return fmt.Errorf("%w: the oldest key under this name has no lease, so it may be data; "+
			"if it is not, delete it with etcdctl", errors.ErrUnsupported)
	}
	_, key, _ := strings.Cut(holder.ID, " ")
	unchanged := clientv3.Compare(clientv3.CreateRevision(key), "=", created)
	reply, err := s.client.Txn(ctx).If(unchanged).Then(clientv3.OpDelete(key)).Commit()
	if err == nil && !reply.Succeeded {
		return driver.ErrLost
	}
	return s.classify(err)
}
