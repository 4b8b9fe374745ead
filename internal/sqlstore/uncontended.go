package sqlstore

import (
	"context"
	"errors"
	"hash/maphash"
	"math"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/leases"
)

// WholeEdits is what a batch of edits amounts to if nobody else uses its records. The keys are sorted.
type WholeEdits struct {
	// Creates has records that must not exist yet, and Deletes those that must still have that Value.
	Creates, Deletes []leases.Record
	// Renewals has records that must still have that Value, which the same place of Renewed replaces.
	Renewals []leases.Record
	Renewed  []string
	// JoinUntil must be later than the server's clock for anything to be created or renewed.
	JoinUntil int64
	Durable   bool // see [leases.Edit]
}

// An uncontended store spares the server the work of parsing records, if a Locker has them to itself.
// When that guess is wrong the edit is reported as Locked, and is sent again in full.
type uncontended struct {
	Server
	sessions *sessionPool
	seed     maphash.Seed
	hints    [1024]atomic.Bool
}

// crowded says whether others were using the record when it was last edited. Keys share these hints.
func (u *uncontended) crowded(key string) *atomic.Bool {
	return &u.hints[maphash.String(u.seed, key)%uint64(len(u.hints))]
}

func (u *uncontended) Edit(ctx context.Context, edits []leases.Edit) (leases.Reply, error) {
	whole, expected := u.plan(edits)
	reply, err := u.editWhole(ctx, whole)
	if errors.Is(err, errors.ErrUnsupported) {
		reply, err = u.Server.Edit(ctx, edits)
	} else {
		reply = InOrder(reply, keysOf(expected))
		for i, done := range reply.Records {
			reply.Records[i].Value, reply.Records[i].Found = expected[i].Value, expected[i].Found
			if done.Key == "" {
				reply.Records[i] = leases.Record{Outcome: leases.Locked}
			}
		}
	}
	if err != nil {
		return reply, err
	}
	for i, record := range reply.Records {
		u.crowded(edits[i].Key).Store(!isOwn(record, edits[i]))
	}
	return reply, nil
}

// editWhole also sends the requests for companion locks that are staged, in the same message if it can.
func (u *uncontended) editWhole(ctx context.Context, edits *WholeEdits) (leases.Reply, error) {
	s := u.sessions.open()
	if s != nil && edits != nil && len(edits.Renewals) == 0 && u.EditsWithCompanions() {
		r := s.stage(&request{edits: edits})
		if err := r.await(ctx); err != nil {
			return leases.Reply{}, failure.AsOutage(err)
		}
		return r.answer.Edited, r.answer.EditErr
	}
	if s != nil {
		s.flush()
	}
	if edits == nil {
		return leases.Reply{}, errors.ErrUnsupported
	}
	return u.EditWhole(ctx, edits)
}

// plan also returns each record as it will be. Both are nil unless every edit creates, deletes or renews a
// whole record. A lone renewal does not count, because it gains little and a wrong guess would delay it.
func (u *uncontended) plan(edits []leases.Edit) (whole *WholeEdits, expected []leases.Record) {
	whole, expected = &WholeEdits{JoinUntil: math.MaxInt64}, make([]leases.Record, 0, len(edits))
	for _, e := range edits {
		if e.KeepUntil != 0 || len(e.Broken) > 0 || e.Renews && len(edits) == 1 || u.crowded(e.Key).Load() {
			return nil, nil
		}
		result := e.Apply(e.Seen.Value, e.SeenAt.UnixMicro())
		joins := slices.ContainsFunc(e.Changes, func(c leases.Change) bool { return c.JoinUntil != 0 })
		switch {
		case e.Renews && (joins || result.Before == 0):
			return nil, nil
		case e.Renews:
			whole.Renewals = append(whole.Renewals, leases.Record{Key: e.Key, Value: e.Seen.Value})
			whole.Renewed, whole.JoinUntil = append(whole.Renewed, result.Value), min(whole.JoinUntil, result.Before)
		case e.Seen.Value == "" && result.Value != "":
			whole.Creates = append(whole.Creates, leases.Record{Key: e.Key, Value: result.Value})
		case e.Seen.Value != "" && result.Value == "":
			whole.Deletes = append(whole.Deletes, leases.Record{Key: e.Key, Value: e.Seen.Value})
		default:
			return nil, nil
		}
		for _, c := range e.Changes {
			if c.JoinUntil != 0 {
				whole.JoinUntil = min(whole.JoinUntil, c.JoinUntil)
			}
		}
		whole.Durable = whole.Durable || e.Durable
		expected = append(expected, leases.Record{Key: e.Key, Value: result.Value, Found: result.Found})
	}
	return whole, expected
}

// isOwn reports whether the edit has left nothing but the entries that it wrote.
func isOwn(record leases.Record, edit leases.Edit) bool {
	written := 0
	for _, c := range edit.Changes {
		if !c.Removes() && strings.Contains(record.Value, c.Match()) {
			written++
		}
	}
	return record.Outcome == leases.Applied && (record.Value == "" || written > 0 && strings.Count(record.Value, "\n") == written)
}

func keysOf(records []leases.Record) []string {
	keys := make([]string, len(records))
	for i, record := range records {
		keys[i] = record.Key
	}
	return keys
}
