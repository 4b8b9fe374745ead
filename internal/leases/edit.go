package leases

import (
	"cmp"
	"slices"
	"strconv"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/turn"
)

// An Edit is what one request does to one record. Its times are Unix microseconds on the store's clock.
type Edit struct {
	Key string
	// KeepUntil raises the record's own before the changes, which stops the joins that are still on their way.
	KeepUntil int64
	// Changes has the removals first.
	Changes []Change
	// Durable asks that a write outlast a crash or a failover before it is reported.
	Durable bool
	// Renews reports that a hold depends on the edit.
	Renews bool
	// Broken lists the claims whose holds the edit breaks. A store that sends notices wakes them too.
	Broken []string

	// Seen is the record as the Locker last saw it, at SeenAt. At first both are zero.
	Seen   Record
	SeenAt time.Time
}

// QueueWait is how long a lone edit may wait behind other edits of its record. When there are
// more than the store can serve, the waiters give up first, and so the holders get through.
func (e Edit) QueueWait(ttl time.Duration) time.Duration {
	if e.Renews {
		return 3 * LockWait(ttl)
	}
	return LockWait(ttl)
}

// A Change removes one entry, or extends it, or adds it at the end.
type Change struct {
	// Entry is the new entry. A removal has only the ID, and a Deadline if the entry must still have that one.
	Entry
	// JoinUntil allows a missing entry to be added, while it is later than the clock and than the record's KeepUntil.
	JoinUntil int64
	// Wait allows the entry to be added even if it does not hold then.
	Wait bool
}

// Removes reports whether the change is a removal.
func (c Change) Removes() bool { return c.Metadata == "" }

// Grant reports whether the change needs a sequence if its entry is first.
func (c Change) Grant() bool { return c.JoinUntil != 0 && !c.Mode.Shared }

// Match is the start of the line that the change concerns, with the newline before it.
func (c Change) Match() string {
	if c.Removes() && c.Deadline != 0 {
		return "\n" + c.ID + " " + strconv.FormatInt(c.Deadline, 10) + " "
	}
	return "\n" + c.ID + " "
}

// An Admission is the rule for adding an entry, in a form that SQL can check without parsing the record.
type Admission struct {
	// Field, unless it is empty, may occur in the record only as the start of Like.
	// A quote cannot stand bare in a label, so only real fields of the metadata match.
	Field, Like string
	// Limit, unless it is 0, is the most entries that the record may have afterwards.
	Limit int
}

// Admission returns the change's rule.
func (c Change) Admission() Admission {
	const mode = `,"mode":`
	switch {
	case c.Wait:
		return Admission{}
	case c.Mode.Permits > 0:
		return Admission{Field: mode, Like: mode + `"shared","permits"`, Limit: c.Mode.Permits}
	case c.Mode.Shared:
		return Admission{Field: mode, Like: mode + `"shared","since"`}
	}
	return Admission{Limit: 1}
}

// A Result is a record after an edit.
type Result struct {
	// Value is empty if the record is no longer needed.
	Value string
	// Written reports that Value must be stored, even if it says nothing new.
	Written bool
	Found   []bool
	// Held reports that one of the changes is a holder's, and Grant that it needs a sequence.
	Held, Grant bool
	// Before, unless it is 0, is the earliest deadline that was extended. From then on the edit has another result.
	Before int64
	// Woken lists the other entries whose turn has come.
	Woken []Entry
}

// Apply defines what an edit does to a value at the time now. The SQL backends do the same in SQL.
func (e Edit) Apply(value string, now int64) Result {
	result := Result{Value: value, Found: make([]bool, len(e.Changes))}
	q, err := decode(e.Key, value)
	if err != nil {
		return result
	}
	notified := map[string]bool{} // claims that need no wake-up
	for _, entry := range q.entries[:q.holders()] {
		notified[entry.ID] = true
	}
	changed := e.KeepUntil > q.keepUntil
	q.keepUntil = max(q.keepUntil, e.KeepUntil)
	for i, c := range e.Changes {
		place := q.place(c.ID)
		result.Found[i] = place >= 0 && (!c.Removes() || c.Deadline == 0 || c.Deadline == q.entries[place].Deadline)
		switch {
		case result.Found[i] && c.Removes():
			q.entries = slices.Delete(q.entries, place, place+1)
		case result.Found[i]:
			// An expired entry stays expired. A deadline never falls, because the holder may rely on it.
			if old := q.entries[place].Deadline; now < old && old < c.Deadline {
				q.entries[place], result.Before = c.Entry, min(cmp.Or(result.Before, old), old)
			}
		case c.JoinUntil > max(now, q.keepUntil) && (c.Wait || q.hasRoomFor(c.Mode)):
			q.entries = append(q.entries, c.Entry)
		default:
			continue
		}
		changed = true
	}
	if q.unused(now) {
		result.Value, result.Written = "", value != ""
	} else if changed {
		result.Value, result.Written = q.encode(), true
	}
	for _, entry := range q.entries[:q.holders()] {
		own := slices.IndexFunc(e.Changes, func(c Change) bool { return c.ID == entry.ID && !c.Removes() })
		if own >= 0 {
			result.Held, result.Grant = true, e.Changes[own].Grant()
		} else if !notified[entry.ID] {
			result.Woken = append(result.Woken, entry)
		}
	}
	return result
}

// hasRoomFor is the rule of [Admission]. It lets a permit in behind one that has a lower number and still waits.
func (q queue) hasRoomFor(mode driver.Mode) bool {
	return !slices.ContainsFunc(q.entries, func(e Entry) bool { return !turn.Follows(e.Mode, mode, len(q.entries)) })
}
