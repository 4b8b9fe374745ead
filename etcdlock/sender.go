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

// A transaction is one request of one claim. It runs steps if its conditions hold, and otherwise instead.
// One with no conditions has a single step.
type transaction struct {
	conditions     []clientv3.Cmp
	steps, instead []clientv3.Op
	// putsIn is the directory in which a key is put, or the tombstone that is written. Two
	// transactions with the same value must not share a revision: their keys would
	// tie for a place in the queue, or etcd would refuse the repeated key.
	putsIn     string
	readsState bool

	// The rest is the result.
	succeeded bool
	replies   []*pb.ResponseOp // of the operations that ran
	state     prefixState      // after the whole batch, if readsState is set
	seenAt    int64            // the replies show every change up to this revision
	err       error
}

// run sends t in a batch with the other transactions that are waiting to be sent.
func (s *store) run(ctx context.Context, t *transaction) error {
	if err := s.batcher.Do(ctx, t); err != nil {
		return err
	}
	return t.err
}

// send splits a batch into as few round trips as putsIn allows.
func (s *store) send(ctx context.Context, batch []*transaction) {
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
			fail(later, rpctypes.ErrNoSpace) // These are all puts, which a full etcd would refuse one by one.
			return
		}
		batch = later
	}
	if len(batch) == 1 { // A lone request skips the loop, which saves an allocation.
		s.sendAlone(ctx, batch[0])
	}
}

// sendAlone needs no nested transaction, which costs the server more.
func (s *store) sendAlone(ctx context.Context, t *transaction) {
	if t.conditions == nil && t.steps[0].IsDelete() { // A plain delete costs less still.
		response, err := s.client.Do(ctx, t.steps[0])
		deleted := &pb.ResponseOp_ResponseDeleteRange{ResponseDeleteRange: (*pb.DeleteRangeResponse)(response.Del())}
		t.replies, t.err = []*pb.ResponseOp{{Response: deleted}}, err
		return
	}
	steps, instead := t.steps, t.instead
	if t.readsState {
		read := s.readPrefixState()
		steps = append(slices.Clip(steps), read)
		if t.conditions != nil {
			instead = append(slices.Clip(instead), read)
		}
	}
	reply, err := s.roundTrip(ctx, t.conditions, steps, instead)
	if t.err = err; err != nil {
		return
	}
	t.succeeded, t.replies, t.seenAt = reply.Succeeded, reply.Responses, reply.Header.Revision
	if t.readsState {
		t.replies, t.state = t.replies[:len(t.replies)-1], s.stateIn(reply)
	}
}

func (s *store) sendTogether(ctx context.Context, batch []*transaction) {
	if len(batch) == 1 {
		s.sendAlone(ctx, batch[0])
		return
	}
	// etcd 3.4 checks no rights inside a nested transaction, so it would grant a lock that this user
	// cannot release. It does check the else branch, so the puts are repeated there. That branch never runs.
	ops, rights := make([]clientv3.Op, 0, len(batch)+1), make([]clientv3.Op, 0, len(batch))
	readsState := false
	for _, t := range batch {
		if t.conditions == nil {
			ops = append(ops, t.steps[0])
		} else {
			ops = append(ops, clientv3.OpTxn(t.conditions, t.steps, t.instead))
		}
		if t.putsIn != "" {
			rights = append(rights, clientv3.OpPut(t.putsIn, ""))
		}
		readsState = readsState || t.readsState
	}
	if readsState {
		ops = append(ops, s.readPrefixState())
	}
	reply, err := s.roundTrip(ctx, nil, ops, rights)
	switch {
	case err == nil:
		var state prefixState
		if readsState {
			state = s.stateIn(reply)
		}
		for i, t := range batch {
			// A later transaction in the batch may have changed what this one read, so it counts as the revision before.
			t.replies, t.state, t.seenAt, t.err = reply.Responses[i:i+1], state, reply.Header.Revision-1, nil
			if nested := t.replies[0].GetResponseTxn(); nested != nil {
				t.succeeded, t.replies = nested.Succeeded, nested.Responses
			}
		}
	case errors.Is(err, rpctypes.ErrNoSpace) && len(rights) > 0:
		// A full etcd refuses every put, so only the rest is sent again.
		fail(batch, err)
		s.send(ctx, slices.DeleteFunc(slices.Clone(batch), func(t *transaction) bool { return t.putsIn != "" }))
	case mayPassInHalves(err):
		s.sendTogether(ctx, batch[:len(batch)/2])
		s.sendTogether(ctx, batch[len(batch)/2:])
	default:
		fail(batch, err)
	}
}

func fail(batch []*transaction, err error) {
	for _, t := range batch {
		t.err = err
	}
}

// roundTrip sends one etcd transaction, and records the header of its reply.
func (s *store) roundTrip(ctx context.Context, conditions []clientv3.Cmp, steps, instead []clientv3.Op) (*pb.TxnResponse, error) {
	known := s.history.newestRevision()
	response, err := s.client.Do(ctx, clientv3.OpTxn(conditions, steps, instead))
	if err != nil {
		return nil, err
	}
	reply := (*pb.TxnResponse)(response.Txn())
	s.history.observe(reply.Header, known)
	return reply, nil
}
