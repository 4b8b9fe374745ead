package format

import (
	"sync/atomic"
	"time"
)

// A Hold remembers a grant until a later request, such as the first renewal, adds it to the claim's
// metadata. A short hold then costs no write. Only inspection needs it. The zero value has no grant.
type Hold struct {
	sequence int64
	granted  time.Time
	due      atomic.Bool
}

// Grant records a grant that was made just now. The sequence of a shared hold is 0. Grant must not overlap Take.
func (h *Hold) Grant(sequence int64) {
	h.sequence, h.granted = sequence, time.Now()
	h.due.Store(true)
}

// Take returns metadata with the grant added, unless an earlier call has returned that.
func (h *Hold) Take(metadata string) (_ string, due bool) {
	if !h.due.Swap(false) {
		return "", false
	}
	return WithHold(metadata, h.sequence, h.granted), true
}

// Retry makes the next Take return the metadata again, after a write of it has failed.
func (h *Hold) Retry() { h.due.Store(true) }
