package etcdlock

import (
	"context"
	"encoding/binary"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
)

// results implements [driver.Results].
type results struct{ *store }

func (s results) resultKey(key string) string { return s.reserved + "result:" + format.Escape(key) }

func (s results) Load(ctx context.Context, key string) ([]byte, error) {
	kept, err := s.LoadResult(ctx, key)
	return kept.Value, err
}

func (s results) LoadResult(ctx context.Context, key string) (driver.Result, error) {
	found, err := s.client.Get(ctx, s.resultKey(key))
	if err != nil || len(found.Kvs) == 0 {
		return driver.Result{}, s.classify(err)
	}
	sealed, err := format.Unseal(found.Kvs[0].Value)
	return driver.Result{Key: key, Value: sealed.Value, Token: sealed.Token}, err
}

// Save attaches the result to a lease that nobody renews.
func (s results) Save(ctx context.Context, kept driver.Result) error {
	if kept.Forget {
		return s.classify(s.replace(ctx, kept, clientv3.OpDelete(s.resultKey(kept.Key), clientv3.WithPrevKV()), clientv3.NoLease))
	}
	lease, shared, err := s.resultLeases.take(ctx, s.client, kept)
	if err != nil {
		return s.classify(err)
	}
	sealed, own := format.Sealed{Token: kept.Token, Value: kept.Value}, clientv3.NoLease
	if !shared {
		sealed.Milliseconds, own = format.Milliseconds(kept.Keep), lease
	}
	err = s.replace(ctx, kept, clientv3.OpPut(s.resultKey(kept.Key), string(sealed.Bytes()), clientv3.WithLease(lease), clientv3.WithPrevKV()), own)
	if leaseIsGone(err) && shared {
		return fmt.Errorf("%w: %w", driver.ErrUnavailable, err) // The core tries again, and within a second that gets a new lease.
	} else if leaseIsGone(err) {
		return nil // The result's time ran out before it was written.
	}
	return s.classify(err)
}

// replace runs write unless the key has a newer result. It revokes the lease that is then unused: own, or that of the result before.
func (s results) replace(ctx context.Context, kept driver.Result, write clientv3.Op, own clientv3.LeaseID) error {
	// A stored value starts with its token, so comparing the bytes compares the tokens.
	newerIsKept := clientv3.Compare(clientv3.Value(s.resultKey(kept.Key)), ">", string(binary.BigEndian.AppendUint64(nil, uint64(kept.Token)+1)))
	reply, err := s.client.Txn(ctx).If(newerIsKept).Else(write).Commit()
	unused := clientv3.NoLease
	if err == nil && !reply.Succeeded {
		before := reply.Responses[0].GetResponsePut().GetPrevKv()
		if deleted := reply.Responses[0].GetResponseDeleteRange().GetPrevKvs(); len(deleted) > 0 {
			before = deleted[0]
		}
		if sealed, _ := format.Unseal(before.GetValue()); sealed.Milliseconds > 0 { // 0 marks a shared lease
			unused = clientv3.LeaseID(before.GetLease())
		}
	} else if err == nil || wasRefused(err) {
		unused = own
	}
	if unused != clientv3.NoLease {
		_, _ = s.client.Revoke(ctx, unused) // If this fails, the lease expires.
	}
	return err
}

// Sweep has nothing to do: etcd deletes a result when its lease expires.
func (results) Sweep(context.Context) (time.Duration, error) { return 0, nil }
