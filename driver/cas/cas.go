package cas

import (
	"cmp"
	"context"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/leases"
)

// Guarantees returns what the driver keeps on any store, for a [driver.Connector].
func Guarantees() driver.Guarantees { return leases.Guarantees }

// New returns a driver that keeps locks in store, once the store has answered. The
// driver closes store, and so does New if it fails. Call it from the Connect of a
// [driver.Connector], and make the store's connections through config.Dial.
//
// The driver offers everything except results. To add those, embed it in a type whose Info sets them.
func New(ctx context.Context, store Store, config driver.Config, options Options) (driver.Driver, error) {
	e := &editor{store: store}
	adapted := leases.Options{Tick: options.Tick, JoinDelay: e.backoff.delay}
	if options.Listen != nil {
		adapted.Listen = func(ctx context.Context, notify func(leases.Notice)) error {
			return options.Listen(ctx, func(id string) { notify(leases.Notice{ID: id}) })
		}
	}
	return leases.New(ctx, e, config, adapted)
}

// An editor applies edits in the client, and writes each record back on the condition that it has not changed.
type editor struct {
	store   Store
	backoff backoff
}

func (e *editor) Read(ctx context.Context, keys []string) (leases.Reply, error) {
	return convert(e.store.Read(ctx, keys))
}

func (e *editor) List(ctx context.Context, prefix, cursor string) (leases.Reply, error) {
	return convert(e.store.List(ctx, prefix, cursor))
}

func (e *editor) Close(ctx context.Context) error { return e.store.Close(ctx) }

// Edit plans from the record that was last seen, which is at first "absent". A successful
// write confirms that record. An edit that would write nothing needs a read instead.
func (e *editor) Edit(ctx context.Context, edits []leases.Edit) (leases.Reply, error) {
	reply := leases.Reply{Records: make([]leases.Record, len(edits))}
	results := make([]leases.Result, len(edits))
	plan := func(i int, from leases.Record, at time.Time) {
		results[i] = edits[i].Apply(from.Value, at.UnixMicro())
		reply.Records[i] = leases.Record{Value: results[i].Value, Version: from.Version, Found: results[i].Found}
	}
	var (
		keys   []string
		writes []Write
		index  []int // of the edit behind each key or write
	)
	for i, edit := range edits {
		plan(i, edit.Seen, edit.SeenAt)
		if !results[i].Written || edit.Seen.Outcome == leases.UnreadConflict {
			keys, index = append(keys, edit.Key), append(index, i)
		}
	}
	if len(keys) > 0 {
		current, err := e.Read(ctx, keys)
		if err = cmp.Or(err, current.Check(len(keys))); err != nil {
			return reply, err
		}
		for n, i := range index {
			plan(i, current.Records[n], current.Now)
		}
		reply.Now, index = current.Now, nil
	}
	for i, edit := range edits {
		if results[i].Written {
			writes, index = append(writes, newWrite(edit, reply.Records[i].Version, results[i])), append(index, i)
		}
	}
	if len(writes) == 0 {
		return reply, nil
	}

	written, err := e.store.Write(ctx, writes)
	current, err := convert(written, err)
	if err = cmp.Or(err, current.Check(len(writes))); err != nil {
		return reply, err
	}
	reply.Now = current.Now
	for n, i := range index {
		switch record := written.Records[n]; {
		case record.Written && writes[n].Value == nil:
			reply.Records[i].Version = ""
		case record.Written:
			reply.Records[i].Version, reply.Records[i].Sequence = record.Version, record.Sequence
		case record.Version == writes[n].Version: // the store did not say what the record has become
			reply.Records[i] = leases.Record{Outcome: leases.UnreadConflict}
		default:
			reply.Records[i] = current.Records[n]
			reply.Records[i].Outcome = leases.Conflict
		}
		if !written.Records[n].Written && edits[i].SeenAt.UnixMicro() == 0 {
			e.backoff.count(edits[i].Key, current.Now)
		}
	}
	return reply, nil
}

func newWrite(edit leases.Edit, version string, result leases.Result) Write {
	// No hold is handed over here, so a waiter's entry need not be durable.
	durable := result.Held || edit.KeepUntil != 0 || len(edit.Broken) > 0
	w := Write{Key: edit.Key, Version: version, Durable: durable, Grant: result.Grant}
	if result.Value != "" {
		w.Value = []byte(result.Value)
	}
	for _, entry := range result.Woken {
		w.Wake = append(w.Wake, entry.ID)
	}
	w.Wake = append(w.Wake, edit.Broken...)
	return w
}

func convert(reply Reply, err error) (leases.Reply, error) {
	converted := leases.Reply{Records: make([]leases.Record, len(reply.Records)), Now: reply.Now, Next: reply.Next}
	for i, record := range reply.Records {
		converted.Records[i].Key = record.Key
		if record.Version != "" && len(record.Value) > 0 {
			converted.Records[i].Value, converted.Records[i].Version = string(record.Value), record.Version
		}
	}
	return converted, err
}
