package etcdlock

import (
	"context"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/tasks"
)

// listingAdvantage is roughly how many keys etcd lists in the time that it takes to look one up.
const listingAdvantage = 16

// Renew extends the lease, and then reads each claim's key. The read also proves that there is a
// quorum. The keep-alive does not, because a leader that has been replaced can still acknowledge it.
func (s *store) Renew(ctx context.Context, claims []driver.Claim) []driver.Renewal {
	// The client sends requests to its members in turn. While an earlier renewal is
	// unanswered, each request is sent twice, so that one hung member cannot take both.
	copies := make([]string, min(s.renewals.Add(1), 2))
	defer s.renewals.Add(-1)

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
			listed, indexes = s.splitByListing(ctx, l, claims, indexes)
		}
		for size := batchLimit; err == nil && len(indexes) > 0; {
			chunk, reconnects := indexes[:min(size, len(indexes))], s.reconnects.Load()
			// The keys are read only if one of them has changed.
			unchanged, reads := make([]clientv3.Cmp, len(chunk)), make([]clientv3.Op, len(chunk))
			for n, i := range chunk {
				c := claims[i].(*claim)
				unchanged[n], reads[n] = c.keyUnchanged(), clientv3.OpGet(c.key, clientv3.WithKeysOnly())
			}
			var reply *pb.TxnResponse
			reply, err = tasks.First(ctx, copies, func(ctx context.Context, _ string) (*pb.TxnResponse, error) {
				return s.roundTrip(ctx, unchanged, nil, reads)
			})
			if len(chunk) > 1 && mayPassInHalves(err) {
				size, err = len(chunk)/2, nil
			} else if err == nil {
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
	s.recordHolds(claims)
	return results
}

// splitByListing lists the keys on the lease in one request, and returns the claims that the listing confirms.
// The rest must be read, because the listing may lag. One claim is always among them, to prove the quorum.
func (s *store) splitByListing(ctx context.Context, l *lease, claims []driver.Claim, indexes []int) (listed, rest []int) {
	listing, err := s.client.TimeToLive(ctx, l.id, clientv3.WithAttachedKeys())
	if err != nil {
		return nil, indexes
	}
	attached := make(map[string]bool, len(listing.Keys))
	for _, key := range listing.Keys {
		attached[string(key)] = true
	}
	for n, i := range indexes {
		// The listing shows no revisions. A late put may have created the key again, or a restore may have brought back an older one.
		c := claims[i].(*claim)
		if n > 0 && attached[c.key] && !c.putInDoubt && c.verifiedAt.Load() == s.reconnects.Load() {
			listed = append(listed, i)
		} else {
			rest = append(rest, i)
		}
	}
	return listed, rest
}

// verify returns ErrLost if the nth read of a renewal shows that the hold is gone.
// reconnects is the store's count from before that request was sent.
func (c *claim) verify(reply *pb.TxnResponse, n int, reconnects int64) error {
	if !reply.Succeeded {
		if created, _ := position(reply.Responses[n].GetResponseRange().Kvs, c.key); created != c.created {
			return driver.ErrLost
		}
	}
	c.verifiedAt.Store(reconnects)
	c.watchOwnKey(reply.Header.Revision)
	return nil
}

// recordHolds adds each grant to its metadata, once. It does so in the background, because a renewal must not wait for writes.
func (s *store) recordHolds(claims []driver.Claim) {
	var due []*claim
	var puts []*transaction
	for _, held := range claims {
		c := held.(*claim)
		if metadata, isDue := c.hold.Take(c.metadata); isDue {
			put := clientv3.OpPut(c.key, metadata, clientv3.WithLease(c.lease.id))
			due = append(due, c)
			puts = append(puts, &transaction{conditions: []clientv3.Cmp{c.keyUnchanged()}, steps: []clientv3.Op{put}, putsIn: c.key})
		}
	}
	if len(due) == 0 {
		return
	}
	s.tasks.Go(func() {
		for batch := range slices.Chunk(puts, batchLimit) {
			s.send(context.Background(), batch)
		}
		for i, c := range due {
			if puts[i].err != nil {
				c.hold.Retry()
			}
		}
	})
}
