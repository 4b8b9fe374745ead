package etcdlock

import (
	"context"
	"errors"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// batchLimit keeps a batch, and the transactions nested in it, within etcd's default of 128 operations.
const batchLimit = 100

// A transaction is one request of one claim. The sender fills in the result.
type transaction struct {
	op clientv3.Op
	// putsIn is the directory in which op puts a key, or the tombstone that it writes. Two
	// transactions with the same value must not share a revision: their keys would
	// tie for a place in the queue, or etcd would refuse the repeated key.
	putsIn string

	reply    *pb.TxnResponse // nil if op is a plain delete
	deleted  int64
	cluster  uint64
	revision int64 // of the store, after the whole batch
	seenAt   int64 // op's reads show every change up to this revision
	err      error
}

// read returns the reply to the nth read in op, or nil if there is none. A put may come before the reads.
func (t *transaction) read(n int) *pb.RangeResponse {
	if t.reply.Responses[0].GetResponsePut() != nil {
		n++
	}
	if n >= len(t.reply.Responses) {
		return nil
	}
	return t.reply.Responses[n].GetResponseRange()
}

// A sender sends the batches that the store's batcher has collected.
type sender struct{ *store }

// send splits a batch into as few round trips as putsIn allows.
func (s sender) send(ctx context.Context, batch []*transaction) {
	if ctx.Done() == nil { // The batcher gives a batch no deadline.
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(s.life, s.config.Timeout)
		defer cancel()
	}
	for len(batch) > 1 {
		var now, later []*transaction
		written := make(map[string]bool, len(batch))
		for _, t := range batch {
			if t.putsIn != "" && written[t.putsIn] {
				later = append(later, t)
			} else {
				now, written[t.putsIn] = append(now, t), true
			}
		}
		s.sendTogether(ctx, now)
		if slices.ContainsFunc(now, func(t *transaction) bool { return errors.Is(t.err, rpctypes.ErrNoSpace) }) {
			for _, t := range later { // These are all puts, which a full etcd would refuse one by one.
				t.err = rpctypes.ErrNoSpace
			}
			return
		}
		batch = later
	}
	if len(batch) == 1 { // A lone request skips the loop, which saves an allocation.
		s.sendAlone(ctx, batch[0])
	}
}

func (s sender) sendAlone(ctx context.Context, t *transaction) {
	if t.op.IsDelete() { // A plain delete costs the server less than a transaction.
		response, err := s.client.Do(ctx, t.op)
		t.deleted, t.err = (*pb.DeleteRangeResponse)(response.Del()).GetDeleted(), err
		return
	}
	t.reply, t.err = s.roundTrip(ctx, t.op)
	t.cluster, t.revision = t.reply.GetHeader().GetClusterId(), t.reply.GetHeader().GetRevision()
	t.seenAt = t.revision
}

func (s sender) sendTogether(ctx context.Context, batch []*transaction) {
	if len(batch) == 1 {
		s.sendAlone(ctx, batch[0])
		return
	}
	ops := make([]clientv3.Op, len(batch))
	// etcd 3.4 checks no rights inside a nested transaction, so it would grant a lock that this user
	// cannot release. It does check the else branch, so the puts are repeated there. That branch never runs.
	rights := make([]clientv3.Op, 0, len(batch))
	for i, t := range batch {
		ops[i] = t.op
		if t.putsIn != "" {
			rights = append(rights, clientv3.OpPut(t.putsIn, ""))
		}
	}
	reply, err := s.roundTrip(ctx, clientv3.OpTxn(nil, ops, rights))
	if errors.Is(err, rpctypes.ErrNoSpace) && len(rights) > 0 { // A full etcd refuses every put, so only the rest is sent again.
		var rest []*transaction
		for _, t := range batch {
			if t.err = err; t.putsIn == "" {
				rest = append(rest, t)
			}
		}
		s.send(ctx, rest)
		return
	} else if mayPassInHalves(err) {
		s.sendTogether(ctx, batch[:len(batch)/2])
		s.sendTogether(ctx, batch[len(batch)/2:])
		return
	}
	for i, t := range batch {
		if t.err = err; err == nil {
			// A later transaction in the batch may have changed what this one read, so it counts as the revision before.
			t.reply, t.revision, t.seenAt = reply.Responses[i].GetResponseTxn(), reply.Header.Revision, reply.Header.Revision-1
			t.cluster, t.deleted = reply.Header.ClusterId, reply.Responses[i].GetResponseDeleteRange().GetDeleted()
		}
	}
}
