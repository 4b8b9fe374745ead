package etcdlock

import (
	"context"
	"fmt"
	"slices"
	"strconv"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
)

// tokens implements [driver.Tokens].
//
// Until the first raise, a hold's sequence is the revision that created its key. A revision cannot be
// set, so a raise stores an offset. From then on the sequence is that offset plus the revision at the
// grant, which covers the claims that were queued already. A name's sequences rise, because the offset
// never falls, and one hold's key is deleted after its grant and no later than the next grant.
type tokens struct{ *store }

func (s tokens) Raise(ctx context.Context, above int64) (int64, error) {
	found, err := s.client.Get(ctx, s.offsetKey)
	if err != nil {
		return 0, s.classify(err)
	}
	offset, err := s.readOffset(found.Kvs)
	highest := found.Header.Revision + offset
	// Without an offset, a queued claim's sequence may be far below the revision. So even an offset of 0 is stored.
	if err != nil || above == 0 || highest > above && len(found.Kvs) > 0 {
		return highest, err
	}
	// The put makes a revision, so later sequences are greater than above. The fixed width makes values compare as numbers do.
	value := fmt.Sprintf("%019d", max(above-found.Header.Revision, 0))
	_, err = s.client.Txn(ctx).If(clientv3.Compare(clientv3.Value(s.offsetKey), ">", value)).Else(clientv3.OpPut(s.offsetKey, value)).Commit()
	return max(highest, above), s.classify(err)
}

func (s tokens) RaiseName(ctx context.Context, _ driver.Claim, above int64) error {
	_, err := s.Raise(ctx, above)
	return err
}

// readOffset returns the offset in what a read of its key found, or 0 if it found nothing.
func (s *store) readOffset(found []*mvccpb.KeyValue) (int64, error) {
	if len(found) == 0 {
		return 0, nil
	}
	s.raised.Store(true)
	offset, err := strconv.ParseUint(string(found[0].Value), 10, 57)
	if err != nil || len(found[0].Value) != 19 {
		return 0, fmt.Errorf("the key %q does not hold an offset of tokens: delete it, and then raise the tokens above the highest that was issued", s.offsetKey)
	}
	return int64(offset), nil
}

// recordSequences adds each hold's sequence to its metadata, once. After a raise, inspection has no other way to know it.
func (s *store) recordSequences(claims []driver.Claim) {
	var unrecorded []*claim
	for _, held := range claims {
		if c := held.(*claim); !c.mode.Shared && !c.recorded.Swap(true) {
			unrecorded = append(unrecorded, c)
		}
	}
	if len(unrecorded) == 0 {
		return
	}
	s.tasks.Go(func() { // A renewal must not wait for writes.
		for chunk := range slices.Chunk(unrecorded, batchLimit) {
			batch := make([]*transaction, len(chunk))
			for i, c := range chunk {
				put := clientv3.OpPut(c.key, format.WithSequence(c.metadata, c.sequence), clientv3.WithLease(c.lease.id))
				batch[i] = &transaction{op: clientv3.OpTxn([]clientv3.Cmp{c.keyUnchanged()}, []clientv3.Op{put}, nil), putsIn: c.key}
			}
			sender{s}.send(context.Background(), batch)
			for i, c := range chunk {
				c.recorded.Store(batch[i].err == nil)
			}
		}
	})
}
