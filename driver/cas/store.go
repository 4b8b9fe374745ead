// Package cas makes a whole driver out of a store that has a linearizable read,
// a conditional write, a clock and a rising counter.
//
// Each lock is one record, which lists its holders and waiters with their deadlines.
// The package owns that record, and with it the queue, expiry, readers, permits,
// inspection and batching. A [Store] only moves bytes. docs/backends.md has an example.
package cas

import (
	"context"
	"time"
)

// A Store keeps records. Its methods are called from several goroutines, with at
// most 128 keys or writes, and must return when their context ends.
//
// An error that wraps driver.ErrUnavailable, or that comes after the context has
// ended, means that the request may still take effect at any time. Any other
// error is a refusal, and promises that the request can no longer take effect.
type Store interface {
	// Read returns one record for each key, in order. It sees every write that has succeeded.
	Read(ctx context.Context, keys []string) (Reply, error)

	// Write carries out each write whose condition holds, and returns one record for
	// each, in order. The keys are sorted and distinct. The writes need not be atomic together.
	// It must never send a write twice, so turn off the client's own retries.
	//
	// If a write succeeds, its record has Written, the new Version and any Sequence.
	// Otherwise its record should be the current one, which saves a Read, but may be left zero.
	Write(ctx context.Context, writes []Write) (Reply, error)

	// List returns one page of the records whose keys start with prefix. cursor
	// is empty for the first page, and otherwise the Next of the previous one.
	List(ctx context.Context, prefix, cursor string) (Reply, error)

	// Close frees what the store has opened, and fails the calls in flight.
	Close(ctx context.Context) error
}

// A Write replaces or deletes one record, if that record has not changed.
type Write struct {
	// Key has the Locker's prefix and the lock's name. It is at most 1,800 bytes, and not always text.
	Key string
	// Version is the one that the record must have. If it is empty, there must be no record.
	Version string
	// Value is the new content, or nil to delete the record. No value is ever written twice.
	Value []byte
	// Durable asks that the write outlast a crash or a failover before it is reported.
	Durable bool
	// Grant asks for a Sequence, because the write grants an exclusive hold.
	Grant bool
	// Wake lists the ids of claims to wake. If the write succeeds, deliver each
	// to every Locker's [Options.Listen]. A store without Listen ignores them.
	Wake []string
}

// A Reply is a store's answer.
type Reply struct {
	Records []Record
	// Now is the store's clock at some moment during the call. If that clock steps
	// forward, holds expire early, and their holders are told at the next renewal.
	// If it steps back, the locks of dead holders last longer by that much.
	Now time.Time
	// Next is the cursor of List's next page, or empty after the last page.
	Next string
}

// A Record is what is stored under one key. If there is nothing, Version is empty.
type Record struct {
	// Key is needed only from List.
	Key   string
	Value []byte
	// Version must never come back for a key, even after the record has been deleted.
	// A revision, a random number or a hash of the value will do.
	Version string
	// Written reports that a write succeeded.
	Written bool
	// Sequence answers a Grant. It is positive, below 2^57, and greater than every
	// earlier one for the key, even after the record has been deleted. Draw it atomically
	// with the write if you can. Otherwise draw it after the write, and then read the record:
	// if it is no longer the one that was written, fail with driver.ErrUnavailable.
	Sequence int64
}

// Options describes what differs between stores. The zero value suits a store
// that has a precise clock and cannot wake waiters.
type Options struct {
	// Tick is how far Now can be behind the true time of the store, such as a second
	// if it is rounded down to seconds. The TTL must be four ticks or more. A dead
	// holder's lock may last up to two ticks longer than the TTL.
	Tick time.Duration

	// Listen, if set, subscribes to the ids in [Write.Wake] and passes each to wake.
	// It passes an empty id as soon as it has subscribed. It returns when ctx ends or
	// the subscription fails, and is then called again. While there is no
	// subscription, waiters poll.
	Listen func(ctx context.Context, wake func(id string)) error
}
