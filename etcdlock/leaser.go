package etcdlock

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/distlock/distlock/internal/tasks"
)

// A lease is an etcd lease. When it expires, etcd deletes the keys that are attached to it.
type lease struct {
	id clientv3.LeaseID
	// tombstone is the key that a claim writes when it withdraws an unanswered put. Every put
	// requires that this key has not changed since the put was sent, so a late put has no effect.
	tombstone string
	// needsTombstone means that a full etcd has refused such a write.
	needsTombstone atomic.Bool
	// sweptAt is the store's count of reconnects when the lease was last swept for orphaned keys.
	sweptAt atomic.Int64

	mu        sync.Mutex // guards confirmed
	confirmed time.Time  // when the newest request that extended the lease was sent
}

func (l *lease) confirm(sent time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if sent.After(l.confirmed) {
		l.confirmed = sent
	}
}

func (l *lease) lastConfirmed() time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.confirmed
}

// A leaser provides the one etcd lease to which a Locker attaches its keys. Only
// Try and Renew keep that lease alive, so an idle Locker sends nothing.
type leaser struct {
	store      *store
	current    atomic.Pointer[lease] // nil once etcd has said that the lease is gone
	refreshing tasks.Mutex           // held while a Try extends or replaces the lease
	// idleStream keeps a stream for the next keep-alive. A client with a password
	// logs in for every new stream, which costs the server a bcrypt hash.
	idleStream chan *keepAliveStream
}

type keepAliveStream struct {
	pb.Lease_LeaseKeepAliveClient
	end context.CancelFunc
}

func (r *leaser) isFresh(l *lease) bool {
	return l != nil && time.Since(l.lastConfirmed()) < r.store.ttl/6
}

// fresh returns a lease that has most of its TTL left.
func (r *leaser) fresh(ctx context.Context) (*lease, error) {
	if current := r.current.Load(); r.isFresh(current) {
		return current, nil
	}
	if err := r.refreshing.Lock(ctx); err != nil {
		return nil, r.store.classify(err)
	}
	defer r.refreshing.Unlock()
	current := r.current.Load()
	if r.isFresh(current) {
		return current, nil
	}
	if current != nil {
		if err := r.keepAlive(ctx, current); !leaseIsGone(err) {
			return current, r.store.classify(err)
		}
	}
	return r.grant(ctx)
}

func (r *leaser) grant(ctx context.Context) (*lease, error) {
	s := r.store
	sent, known := time.Now(), s.history.newestRevision()
	granted, err := s.client.Grant(ctx, int64(s.ttl/time.Second))
	if err != nil {
		return nil, s.classify(err)
	}
	s.history.observe(granted.ResponseHeader, known)
	if least := time.Duration(granted.TTL) * time.Second; least > s.ttl {
		return nil, fmt.Errorf("a TTL of %v cannot be kept: "+
			"this etcd has no lease shorter than %v, so choose that or more", s.config.TTL, least)
	}
	current := &lease{id: granted.ID, tombstone: fmt.Sprintf("%swithdrawn-%x", s.reserved, granted.ID), confirmed: sent}
	r.current.Store(current)
	return current, nil
}

// keepAlive extends l, and starts a sweep of it once after each reconnect.
// If etcd no longer has l, the next call of fresh grants a new lease.
func (r *leaser) keepAlive(ctx context.Context, l *lease) error {
	sent, err := r.sendKeepAlive(ctx, l)
	if err == nil {
		l.confirm(sent)
		if reconnects := r.store.reconnects.Load(); l.sweptAt.Swap(reconnects) != reconnects {
			r.store.tasks.Go(func() { r.sweep(l) })
		}
	} else if leaseIsGone(err) {
		r.current.CompareAndSwap(l, nil)
	}
	return err
}

// sendKeepAlive returns the time at which it sent the request that etcd answered.
func (r *leaser) sendKeepAlive(ctx context.Context, l *lease) (sent time.Time, err error) {
	sent = time.Now()
	conn := r.store.client.ActiveConnection()
	if conn == nil { // The client of an embedded etcd has no connection.
		_, err = r.store.client.KeepAliveOnce(ctx, l.id)
		return sent, err
	}
	select {
	case stream := <-r.idleStream:
		if err = r.sendOn(ctx, stream, l); err == nil || leaseIsGone(err) || ctx.Err() != nil {
			return sent, err
		}
		// The stream broke while it was idle. Behind an HTTP/2 proxy, that is the only sign of a reconnect.
		r.store.reconnects.Add(1)
	default:
	}
	life, end := context.WithCancel(clientv3.WithRequireLeader(r.store.life))
	stop := context.AfterFunc(ctx, end)
	stream, err := pb.NewLeaseClient(conn).LeaseKeepAlive(life, grpc.WaitForReady(true))
	stop()
	if err != nil {
		end()
		return sent, clientv3.ContextError(ctx, err)
	}
	sent = time.Now()
	return sent, r.sendOn(ctx, &keepAliveStream{stream, end}, l)
}

// sendOn sends one keep-alive, and then either keeps the stream for the next one or ends it.
func (r *leaser) sendOn(ctx context.Context, stream *keepAliveStream, l *lease) error {
	stop := context.AfterFunc(ctx, stream.end)
	_ = stream.Send(&pb.LeaseKeepAliveRequest{ID: int64(l.id)}) // If Send fails, Recv returns the cause.
	reply, err := stream.Recv()
	if !stop() || err != nil {
		stream.end()
		return clientv3.ContextError(ctx, cmp.Or(err, ctx.Err()))
	}
	select {
	case r.idleStream <- stream:
	default:
		stream.end()
	}
	if reply.TTL <= 0 {
		return rpctypes.ErrLeaseNotFound
	}
	return nil
}

// sweep deletes the keys on l that belong to no claim. A restore brings back keys
// that were released, and they would block their names for as long as l is kept alive.
// So does a late put whose tombstone could not be written.
func (r *leaser) sweep(l *lease) {
	s := r.store
	ctx, cancel := context.WithTimeout(s.life, s.config.Timeout)
	defer cancel()
	if l.needsTombstone.Swap(false) {
		if _, err := s.client.Put(ctx, l.tombstone, "", clientv3.WithLease(l.id)); err != nil {
			l.needsTombstone.Store(true)
			l.sweptAt.Store(-1)
		}
	}
	attached, err := s.client.TimeToLive(ctx, l.id, clientv3.WithAttachedKeys())
	if err == nil {
		keys := slices.DeleteFunc(attached.Keys, func(key []byte) bool { return string(key) == l.tombstone })
		for _, key := range s.keys.discardUnused(keys) {
			if _, err = s.client.Delete(ctx, key); err != nil {
				break
			}
		}
	}
	if err != nil {
		l.sweptAt.Store(-1) // The next keep-alive tries again.
	}
}
