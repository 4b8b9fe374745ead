package etcdlock

import (
	"context"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// ownLeasesPerSecond is how many results get a lease of their own before the rest of that second share one.
const ownLeasesPerSecond = 8

// resultLeases gives out the leases that results share. etcd expires only about 1,000 leases a
// second, so a lease for each result of a burst would delay the expiry of dead holders' locks.
type resultLeases struct {
	turn   chan struct{} // full while the fields below are in use
	since  time.Time
	saved  int
	shared map[int64]clientv3.LeaseID // by the seconds for which a result is kept
}

// share returns NoLease unless there is a burst. A shared lease serves for one second, and lasts that much longer.
func (r *resultLeases) share(ctx context.Context, client *clientv3.Client, seconds int64) (clientv3.LeaseID, error) {
	select {
	case r.turn <- struct{}{}:
		defer func() { <-r.turn }()
	case <-ctx.Done():
		return clientv3.NoLease, ctx.Err()
	}
	if time.Since(r.since) >= time.Second {
		r.since, r.saved, r.shared = time.Now(), 0, map[int64]clientv3.LeaseID{}
	}
	if r.saved++; r.saved > ownLeasesPerSecond && r.shared[seconds] == clientv3.NoLease {
		granted, err := client.Grant(ctx, seconds+1)
		if err != nil {
			return clientv3.NoLease, err
		}
		r.shared[seconds] = granted.ID
	}
	return r.shared[seconds], nil
}
