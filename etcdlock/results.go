package etcdlock

import (
	"context"
	"encoding/binary"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/escape"
	"github.com/distlock/distlock/internal/result"
)

func (s *store) resultKey(key string) string { return s.reserved + "result:" + escape.Segment(key) }

func (s *store) Load(ctx context.Context, key string) ([]byte, error) {
	found, err := s.client.Get(ctx, s.resultKey(key))
	if err != nil || len(found.Kvs) == 0 {
		return nil, s.classify(err)
	}
	sealed, err := result.Unseal(found.Kvs[0].Value)
	return sealed.Value, err
}

// Save hangs the result on a lease of its own, which nobody renews.
func (s *store) Save(ctx context.Context, kept driver.Result) error {
	lease, err := s.client.Grant(ctx, int64((kept.Keep+time.Second-1)/time.Second))
	if err != nil {
		return s.classify(err)
	}
	key := s.resultKey(kept.Key)
	sealed := result.Sealed{Token: kept.Token, Milliseconds: result.Milliseconds(kept.Keep), Value: kept.Value}
	// A value starts with its token, so bytes compare as tokens do.
	newerIsKept := clientv3.Compare(clientv3.Value(key), ">", string(binary.BigEndian.AppendUint64(nil, uint64(kept.Token)+1)))
	put := clientv3.OpPut(key, string(sealed.Bytes()), clientv3.WithLease(lease.ID), clientv3.WithPrevKV())
	reply, err := s.client.Txn(ctx).If(newerIsKept).Else(put).Commit()
	unused := clientv3.NoLease
	if err == nil && !reply.Succeeded {
		unused = clientv3.LeaseID(reply.Responses[0].GetResponsePut().GetPrevKv().GetLease())
	} else if err == nil || wasRefused(err) {
		unused = lease.ID
	}
	if unused != clientv3.NoLease {
		_, _ = s.client.Revoke(ctx, unused) // or else it expires
	}
	if leaseIsGone(err) {
		return nil // its time ran out on the way
	}
	return s.classify(err)
}

// Sweep has nothing to do: results go with their leases.
func (*store) Sweep(context.Context) (time.Duration, error) { return 0, nil }
