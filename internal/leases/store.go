// Package leases is a whole driver for a store that keeps one record for each lock.
//
// A record lists the holders and waiters in order, each with a deadline, and a claim holds when its
// entry has reached the front. Claims change a record by edits that depend only on their own entries,
// so they do not conflict. A SQL server applies an edit under the row's lock. Package cas applies
// it in the client, and writes the record back if nobody else has.
package leases

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/distlock/distlock/driver"
)

// A Store keeps records. Its methods are called from several goroutines, with at most 128 keys, and
// return when their context ends. After ErrUnavailable a request may still take effect at any time.
type Store interface {
	// Read returns one record for each key, in order.
	Read(ctx context.Context, keys []string) (Reply, error)

	// Edit does to each record what [Edit.Apply] does, atomically, and returns the results in order.
	// The keys are sorted and distinct. A lone edit waits for its turn, and then for a locked record.
	// Several edits skip such records, so that one name cannot hold up the others.
	Edit(ctx context.Context, edits []Edit) (Reply, error)

	// List returns one page of the records whose keys start with prefix. cursor
	// is empty for the first page, and otherwise the Next of the previous one.
	List(ctx context.Context, prefix, cursor string) (Reply, error)

	// Close frees what the store has opened, and fails the calls in flight.
	Close(ctx context.Context) error
}

// LockWait is how long one request may wait for a record that another transaction has locked.
func LockWait(ttl time.Duration) time.Duration { return min(ttl/10, 250*time.Millisecond) }

// A Reply is a store's answer.
type Reply struct {
	Records []Record
	// Now is the store's clock during the call, and no earlier than the edits. It may be zero if all were Locked.
	Now time.Time
	// Waited, if known, is for how long the store had been working on the request by Now.
	Waited time.Duration
	// Evidence, from a store that can forget, answers an edit that tries. See [driver.Markers].
	Evidence driver.Evidence
	// Next is the cursor of List's next page, or empty after the last page.
	Next string
}

// Check reports whether the reply has a time and that many records. A negative count allows any number.
func (r Reply) Check(records int) error {
	if r.Now.IsZero() || records >= 0 && len(r.Records) != records {
		return fmt.Errorf("the store's reply has %d records and the time %v: "+
			"it must have its clock's time, and one record for each key", len(r.Records), r.Now)
	}
	return nil
}

func (r Reply) allLocked() bool {
	return len(r.Records) > 0 && !slices.ContainsFunc(r.Records, func(r Record) bool { return r.Outcome != Locked })
}

// A Record is what is stored under one key. If there is nothing, Value is empty.
type Record struct {
	// Key is needed only from List.
	Key   string
	Value string
	// Version is for the store's own use. It comes back in [Edit.Seen].
	Version string

	// The rest answers an edit.

	Outcome Outcome
	// Found says for each change whether its entry was there.
	Found []bool
	// Sequence is a new number if the edit leaves a change with Grant first in the record.
	// It is greater than every earlier one for the key.
	Sequence int64
	// Contested reports that a lock outside the record may be in the way of the edit's grant. See [Claim].
	Contested bool
}

// An Outcome says what became of an edit. All but Applied leave the record as it was.
type Outcome uint8

const (
	// Applied comes with the record as the edit has left it.
	Applied Outcome = iota
	// Locked means that another transaction was in the way. The record is not returned.
	Locked
	// Conflict means that the record was not the one in [Edit.Seen]. The current one is returned.
	Conflict
	// UnreadConflict is a Conflict without the current record.
	UnreadConflict
)

// A Notice tells a claim to look at its record, or hands it an exclusive hold.
type Notice struct {
	ID string
	// Sequence, unless it is 0, was drawn while the claim's entry was first and had that Deadline.
	Sequence, Deadline int64
}

// Options describes what differs between stores.
type Options struct {
	// Tick is how far Now can be behind the true time of the store.
	Tick time.Duration
	// MaxKey, unless it is 0, is the length of the longest key that the store can hold.
	MaxKey int

	// Alias, if set, returns the name under which a lock is kept. That name has an empty prefix.
	Alias func(name string) (string, error)

	// Listen, if set, subscribes to the notices for [Result.Woken]. It passes an empty
	// notice as soon as it has subscribed. It returns when ctx ends or the subscription
	// fails, and is then called again. While there is no subscription, waiters poll.
	Listen func(ctx context.Context, notify func(Notice)) error
	// IDSuffix ends the id of each of the Locker's entries, so that notices can be sent to this Locker alone.
	IDSuffix string

	// Vacuum, if set, frees the space that edits have left behind. It is called in the background after many edits.
	Vacuum func(ctx context.Context) error

	// JoinDelay, if set, returns how long a new waiter must leave a record alone.
	JoinDelay func(key string, now time.Time) time.Duration
}
