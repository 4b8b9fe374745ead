package etcdlock

import (
	"context"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/tasks"
)

// listingAdvantage is roughly how many keys etcd lists in the time that it takes to look one up.
const listingAdvantage = 16

// A renewer provides the store's Renew method.
type renewer struct {
	store    *store
	inFlight atomic.Int32 // calls of Renew
}

// Renew extends the lease, and then reads each claim's key. The read also proves that there is a
// quorum. The keep-alive does not, because a leader that has been replaced can still acknowledge it.
func (r *renewer) Renew(ctx context.Context, claims []driver.Claim) []driver.Renewal {
	// The client sends requests to its members in turn. While an earlier renewal is
	// unanswered, each request is sent twice, so that one hung member cannot take both.
	s, copies := r.store, make([]string, min(r.inFlight.Add(1), 2))
	defer r.inFlight.Add(-1)

	results := make([]driver.Renewal, len(claims))
	byLease := map[*lease][]int{}
	for i, c := range claims {
		l := c.(*claim).lease
		byLease[l] = append(byLease[l], i)
	}
	for l, indexes := range byLease {
		_, err := tasks.First(ctx, copies, func(ctx context.Context, _ string) (struct{}, error) {
			return struct{}{}, s.leaser.keepAlive(ctx, l)
		})
		expires := l.lastConfirmed().Add(s.ttl)
		var listed []int
		if err == nil && len(indexes) > max(batchLimit, s.keys.count()/listingAdvantage) {
			listed, indexes = r.splitByListing(ctx, l, claims, indexes)
		}
		for size := batchLimit; err == nil && len(indexes) > 0; {
			chunk, reconnects := indexes[:min(size, len(indexes))], s.reconnects.Load()
			check := r.checkKeys(claims, chunk)
			var reply *pb.TxnResponse
			reply, err = tasks.First(ctx, copies, func(ctx context.Context, _ string) (*pb.TxnResponse, error) {
				return s.roundTrip(ctx, check)
			})
			if len(chunk) > 1 && mayPassInHalves(err) {
				size, err = len(chunk)/2, nil
			} else if err == nil {
				if reply.Succeeded && reply.Responses[0].GetResponseRange().Count > 0 {
					s.raised.Store(true)
				}
				for n, i := range chunk {
					results[i] = driver.Renewal{Expires: expires, Err: claims[i].(*claim).verify(reply, n, reconnects)}
				}
				indexes = indexes[len(chunk):]
			}
		}
		if leaseIsGone(err) {
			err = driver.ErrLost
		} else {
			err = s.classify(err)
		}
		for _, i := range append(listed, indexes...) {
			results[i] = driver.Renewal{Expires: expires, Err: err}
		}
	}
	if s.raised.Load() {
		s.recordSequences(claims)
	}
	return results
}

// splitByListing lists the keys on the lease in one request, and returns the claims that the listing confirms.
// The rest must be read, because the listing may lag. One claim is always among them, to prove the quorum.
func (r *renewer) splitByListing(ctx context.Context, l *lease, claims []driver.Claim, indexes []int) (listed, rest []int) {
	listing, err := r.store.client.TimeToLive(ctx, l.id, clientv3.WithAttachedKeys())
	if err != nil {
		return nil, indexes
	}
	attached := make(map[string]bool, len(listing.Keys))
	for _, key := range listing.Keys {
		attached[string(key)] = true
	}
	for n, i := range indexes {
		// The listing shows no revisions. A late put may have created the key again, or a restore may have brought back an older one.
		if c := claims[i].(*claim); n > 0 && attached[c.key] && !c.putInDoubt && c.verifiedAt.Load() == r.store.reconnects.Load() {
			listed = append(listed, i)
		} else {
			rest = append(rest, i)
		}
	}
	return listed, rest
}

// checkKeys returns a transaction that succeeds and reads the offset if all the claims still hold, and otherwise reads each key.
func (r *renewer) checkKeys(claims []driver.Claim, indexes []int) clientv3.Op {
	conditions, reads := make([]clientv3.Cmp, len(indexes)), make([]clientv3.Op, len(indexes))
	for n, i := range indexes {
		c := claims[i].(*claim)
		conditions[n], reads[n] = c.keyUnchanged(), clientv3.OpGet(c.key, clientv3.WithKeysOnly())
	}
	return clientv3.OpTxn(conditions, []clientv3.Op{clientv3.OpGet(r.store.offsetKey)}, reads)
}
