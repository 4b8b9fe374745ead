package grace

import (
	"encoding/json"
	"slices"
	"time"
)

// A marker is what a prefix keeps in each shard. It is a stored format. Times are in Unix milliseconds.
type marker struct {
	Epoch string `json:"epoch"`
	// Count rises with each write.
	Count int64 `json:"count"`
	// Since is when the latest loss was noticed, or when the marker was made. Nothing is granted before Until.
	Since int64 `json:"since"`
	Until int64 `json:"until"`
	// Cause is empty if the store only looked new.
	Cause cause `json:"cause,omitempty"`
	// Floor is at least every sequence that the Lockers which know of the loss had seen.
	Floor int64 `json:"floor,omitempty"`
	Uses  []use `json:"uses,omitempty"`
}

// A use says that holds with a TTL may be live until some time.
type use struct {
	TTL   int64 `json:"ttl"`
	Until int64 `json:"until"`
	// Owner is set if only one Locker relies on the use, and so may withdraw it.
	Owner string `json:"owner,omitempty"`
}

type cause string

const (
	emptied  cause = "emptied"
	newEpoch cause = "epoch"
	restored cause = "restored"
)

func (c cause) String() string {
	switch c {
	case emptied:
		return "it was flushed, came back empty or has evicted data"
	case newEpoch:
		return "it has restarted, failed over or evicted data"
	case restored:
		return "it has gone back to older data"
	}
	return "it looks new, as an emptied one does"
}

// parse returns the zero marker for text that is not one.
func parse(text string) (m marker) {
	if json.Unmarshal([]byte(text), &m) != nil || m.Count <= 0 {
		return marker{}
	}
	return m
}

func (m marker) exists() bool { return m.Count > 0 }

func (m marker) text() string {
	text, _ := json.Marshal(m) // these types cannot fail
	return string(text)
}

func (m marker) samePeriod(other marker) bool {
	return m.Since == other.Since && m.Until == other.Until && m.Floor == other.Floor
}

// longest returns the longest TTL that a hold may have had at that time.
func (m marker) longest(at int64) (ttl int64) {
	for _, u := range m.Uses {
		if u.Until > at {
			ttl = max(ttl, u.TTL)
		}
	}
	return ttl
}

// usedUntil returns how long a use covers the holds of one Locker.
func (m marker) usedUntil(ttl int64, owner string) (until int64) {
	for _, u := range m.Uses {
		if u.TTL == ttl && (u.Owner == "" || u.Owner == owner) {
			until = max(until, u.Until)
		}
	}
	return until
}

func (m *marker) removeUses(unwanted func(use) bool) {
	m.Uses = slices.DeleteFunc(slices.Clone(m.Uses), unwanted)
}

// addUse keeps the marker short: beyond maxUses, Lockers share one use for each TTL.
func (m *marker) addUse(next use, now int64) {
	m.removeUses(func(u use) bool { return u.Until <= now || u.TTL == next.TTL && u.Owner == next.Owner })
	if len(m.Uses) >= maxUses {
		next.Owner = ""
		m.removeUses(func(u use) bool { return u.TTL == next.TTL && u.Owner == "" })
	}
	m.Uses = append(m.Uses, next)
}

func milliseconds(d time.Duration) int64 { return (d + time.Millisecond - 1).Milliseconds() }

func duration(milliseconds int64) time.Duration {
	return time.Duration(milliseconds) * time.Millisecond
}
