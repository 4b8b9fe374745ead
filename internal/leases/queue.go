package leases

import (
	"crypto/rand"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/turn"
)

// A queue is the content of a record. Its times are Unix microseconds on the store's clock.
//
// It is stored as lines of text, which are a stored format. The first line is
// "1 NONCE KEEP_UNTIL", and each entry is "ID DEADLINE MODE OWNER_METADATA".
type queue struct {
	// entries are in the order in which they came. Their places alone say whose turn it is.
	entries []Entry
	// keepUntil refuses every join whose JoinUntil is no later. The record stays until then, if need be as a tombstone.
	keepUntil int64
}

// These fields of an entry's metadata are a stored format. blockedField is always the last.
const (
	blockedField = `,"blocked":true}`
	nameField    = `,"name":"` // of a lock that has an alias, escaped
)

// An Entry is one holder or waiter.
type Entry struct {
	ID       string
	Deadline int64
	Mode     driver.Mode
	Metadata string
}

// Line is the entry as it is stored, with the newline before it. It is empty for a removal.
func (e Entry) Line() string {
	if e.Metadata == "" {
		return ""
	}
	return "\n" + e.ID + " " + strconv.FormatInt(e.Deadline, 10) + " " + turn.Tag(e.Mode) + " " + e.Metadata
}

// NewHeader returns a record's first line up to its KEEP_UNTIL.
func NewHeader() string { return "1 " + rand.Text()[:13] + " " }

func decode(key, value string) (q queue, err error) {
	if value == "" {
		return q, nil
	}
	q.entries = make([]Entry, 0, strings.Count(value, "\n"))
	header := true
	for line := range strings.SplitSeq(value, "\n") {
		first, rest, _ := strings.Cut(line, " ")
		second, rest, _ := strings.Cut(rest, " ")
		third, metadata, isEntry := strings.Cut(rest, " ")
		switch {
		case header && !isEntry && first == "1":
			q.keepUntil, err = strconv.ParseInt(third, 10, 64)
		case !header && isEntry:
			e := Entry{ID: first, Metadata: metadata}
			if third != "x" {
				e.Mode = turn.ParseTag(third)
			}
			e.Deadline, err = strconv.ParseInt(second, 10, 64)
			q.entries = append(q.entries, e)
		default:
			err = strconv.ErrSyntax
		}
		if err != nil {
			return queue{}, fmt.Errorf("the record %.200q is not a lock that this release can read: "+
				"upgrade distlock, or delete the record if it is damaged", key)
		}
		header = false
	}
	return q, nil
}

func (q queue) encode() string {
	var text strings.Builder
	text.WriteString(NewHeader() + strconv.FormatInt(q.keepUntil, 10))
	for _, e := range q.entries {
		text.WriteString(e.Line())
	}
	return text.String()
}

func (q queue) unused(now int64) bool { return len(q.entries) == 0 && q.keepUntil <= now }

// live returns the queue without the entries whose deadlines have passed.
func (q queue) live(now int64) queue {
	if expired := func(e Entry) bool { return e.Deadline <= now }; slices.ContainsFunc(q.entries, expired) {
		q.entries = slices.DeleteFunc(slices.Clone(q.entries), expired)
	}
	return q
}

// place returns the index of a claim's entry, or -1.
func (q queue) place(id string) int {
	return slices.IndexFunc(q.entries, func(e Entry) bool { return e.ID == id })
}

// holders counts the entries at the front whose turn it is.
func (q queue) holders() (count int) {
	for count < len(q.entries) && turn.Follows(q.entries[0].Mode, q.entries[count].Mode, count) {
		count++
	}
	return count
}

// isTurnOf reports whether a claim's entry is among the holders.
func (q queue) isTurnOf(id string) bool {
	place := q.place(id)
	return 0 <= place && place < q.holders()
}

// turnsBefore counts how often the lock must pass on before the entry at place holds.
func (q queue) turnsBefore(place int) (turns int) {
	for holders := q.holders(); place >= holders; holders = q.holders() {
		q.entries, place, turns = q.entries[holders:], place-holders, turns+1
	}
	return turns
}

// blocks reports whether a new entry would have to wait.
func (q queue) blocks(mode driver.Mode) bool {
	return len(turn.Blockers(mode, q.entries, func(e Entry) driver.Mode { return e.Mode })) > 0
}

// A snapshot is a record, and the store's time when it was current. It is never changed.
type snapshot struct {
	queue
	record   Record
	now      int64
	waited   time.Duration // see Reply
	evidence driver.Evidence
	err      error // the record cannot be decoded
}

func newSnapshot(key string, record Record, reply Reply) *snapshot {
	q, err := decode(key, record.Value)
	return &snapshot{queue: q, record: record, now: reply.Now.UnixMicro(), waited: reply.Waited, evidence: reply.Evidence, err: err}
}

// hasExpired reports whether an edit should remove an entry, or the record itself.
func (s *snapshot) hasExpired() bool {
	return len(s.live(s.now).entries) < len(s.entries) || s.err == nil && s.record.Value != "" && s.unused(s.now)
}
