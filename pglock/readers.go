package pglock

import "slices"

// A bench is the readers of one key on a shared session. The session has the
// key's shared lock at most once, and only while the bench is in its map. So a
// request whose outcome is unknown never makes it release another reader's hold.
type bench struct {
	seated int
	// verdict is the server's answer to the reader that took the lock for all.
	verdict int64
}

// planReader returns what the server must do for a reader's step, if anything.
// planned has the steps of this batch so far, and releases come first.
func (h *sharedSession) planReader(next *step, planned []*step) action {
	mine := next.seat
	if !next.take {
		switch {
		case mine.bench == nil:
			return nothing
		case mine.bench.seated > 1:
			h.unseat(mine)
			return nothing
		}
		return stopReading
	}

	if h.seats[mine.key] != nil {
		return nothing
	}
	others := h.benches[mine.key]
	todo := joinReaders
	if others == nil {
		others, todo = &bench{}, startReading
		h.benches[mine.key] = others
	} else if latest := latestOn(others, planned); latest == stopReading {
		todo = startReading
	} else if latest == nothing && others.verdict != admitted {
		mine.err = errUnsettled
		return nothing
	}
	others.seated++
	mine.bench = others
	return todo
}

func latestOn(readers *bench, planned []*step) action {
	for _, earlier := range slices.Backward(planned) {
		if earlier.seat.bench == readers {
			return earlier.action
		}
	}
	return nothing
}

func (h *sharedSession) applyToReader(done *step, verdict int64) {
	mine := done.seat
	switch readers := mine.bench; {
	case done.action == stopReading:
		done.lost, readers.verdict, verdict = mine.taken && verdict == 0, refused, refused
	case done.action == startReading:
		readers.verdict = verdict
	case readers.verdict != admitted: // it meant to join one that was turned away in this batch
		verdict = readers.verdict
	}
	mine.taken, mine.meetsPermits = verdict == admitted, verdict == meetsPermits
	if !mine.taken {
		h.unseat(mine)
	}
}

func (h *sharedSession) unseat(mine *seat) {
	if mine.bench.seated--; mine.bench.seated == 0 {
		delete(h.benches, mine.key)
	}
	mine.bench, mine.taken = nil, false
}
