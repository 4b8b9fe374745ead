package etcdlock

import (
	"context"
	"encoding/binary"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/tasks"
)

// results implements [driver.Results].
type results struct{ *store }

func (s results) resultKey(key string) string { return s.reserved + "result:" + format.Escape(key) }

func (s results) Load(ctx context.Context, key string) (driver.Result, error) {
	found, err := s.client.Get(ctx, s.resultKey(key))
	if err != nil || len(found.Kvs) == 0 {
		return driver.Result{}, s.classify(err)
	}
	sealed, err := format.Unseal(found.Kvs[0].Value)
	return driver.Result{Key: key, Value: sealed.Value, Token: sealed.Token}, err
}

// Save attaches the result to a lease that nobody renews.
func (s results) Save(ctx context.Context, kept driver.Result) error {
	key, seconds := s.resultKey(kept.Key), int64((kept.Keep+time.Second-1)/time.Second)
	sealed := format.Sealed{Token: kept.Token, Value: kept.Value} // with no Milliseconds, which marks a shared lease
	shared, err := s.resultLeases.share(ctx, s.client, seconds)
	if err != nil {
		return s.classify(err)
	}
	if shared != clientv3.NoLease {
		// A shared lease cannot be revoked, so a key that is saved again and again must not leave one behind each time.
		isNew := clientv3.Compare(clientv3.CreateRevision(key), "=", 0)
		put := clientv3.OpPut(key, string(sealed.Bytes()), clientv3.WithLease(shared))
		reply, err := s.client.Txn(ctx).If(isNew).Then(put).Commit()
		if err == nil && reply.Succeeded || err != nil && !leaseIsGone(err) {
			return s.classify(err)
		}
	}
	own, err := s.client.Grant(ctx, seconds)
	if err != nil {
		return s.classify(err)
	}
	sealed.Milliseconds = format.Milliseconds(kept.Keep)
	put := clientv3.OpPut(key, string(sealed.Bytes()), clientv3.WithLease(own.ID), clientv3.WithPrevKV())
	err = s.replace(ctx, key, kept.Token, put, own.ID)
	if leaseIsGone(err) {
		return nil // The result's time ran out before it was written.
	}
	return s.classify(err)
}

func (s results) Delete(ctx context.Context, key string, token int64) error {
	key = s.resultKey(key)
	return s.classify(s.replace(ctx, key, token, clientv3.OpDelete(key, clientv3.WithPrevKV()), clientv3.NoLease))
}

// replace runs write unless the key has a newer result. It revokes the lease that is then unused: own, or that of the result before.
func (s results) replace(ctx context.Context, key string, token int64, write clientv3.Op, own clientv3.LeaseID) error {
	// A stored value starts with its token, so comparing the bytes compares the tokens.
	newerIsKept := clientv3.Compare(clientv3.Value(key), ">", string(binary.BigEndian.AppendUint64(nil, uint64(token)+1)))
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

// ownLeasesPerSecond is how many results get a lease of their own before the rest of that second share one.
const ownLeasesPerSecond = 8

// resultLeases gives out the leases that results share. etcd expires only about 1,000 leases a
// second, so a lease for each result of a burst would delay the expiry of dead holders' locks.
type resultLeases struct {
	mu     tasks.Mutex // guards the fields below
	since  time.Time
	saved  int
	shared map[int64]clientv3.LeaseID // by the seconds for which a result is kept
}

// share returns NoLease unless there is a burst. A shared lease serves for one second, and lasts that much longer.
func (r *resultLeases) share(ctx context.Context, client *clientv3.Client, seconds int64) (clientv3.LeaseID, error) {
	if err := r.mu.Lock(ctx); err != nil {
		return clientv3.NoLease, err
	}
	defer r.mu.Unlock()
	if time.Since(r.since) >= time.Second {
		r.since, r.saved, r.shared = time.Now(), 0, map[int64]clientv3.LeaseID{}
	}
	r.saved++
	if r.saved > ownLeasesPerSecond && r.shared[seconds] == clientv3.NoLease {
		granted, err := client.Grant(ctx, seconds+1)
		if err != nil {
			return clientv3.NoLease, err
		}
		r.shared[seconds] = granted.ID
	}
	return r.shared[seconds], nil
}
