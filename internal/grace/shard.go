package grace

import (
	"cmp"
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/tasks"
)

// A shard is what one Locker knows of one marker.
type shard struct {
	guard *Guard
	name  string
	// known is never nil. Only look stores it.
	known atomic.Pointer[view]
	// turn is held while a look runs.
	turn tasks.Mutex
}

// A view is a marker that needed no change when it was last read. Its times are on the Locker's clock.
type view struct {
	marker
	evidence driver.Evidence
	asked    time.Time // when the request that read it was sent
	began    time.Time // the marker's Since
	opens    time.Time // the marker's Until
	covered  time.Time // until when the marker covers this Locker's holds
	floor    int64     // a sequence must be greater than this
	// doubt is a loss that this Locker has noticed since, and has not yet seen in the marker.
	doubt cause
}

// An intent says what a look does about this Locker's own use.
type intent uint8

const (
	keepUse intent = iota
	recordUse
	withdrawUse
)

func (s *shard) look(ctx context.Context, want intent) error {
	if err := s.turn.Lock(ctx); err != nil {
		return err
	}
	defer s.turn.Unlock()
	return s.lookInTurn(ctx, want)
}

// lookInTurn reads the marker, and writes to it until it has all that this Locker knows.
func (s *shard) lookInTurn(ctx context.Context, want intent) error {
	g, known := s.guard, s.known.Load()
	var old, next string
	if known.exists() && known.doubt == "" { // a write that is due saves the read, if the marker has not changed
		guess := known.evidence
		if !guess.Now.IsZero() {
			guess.Now = guess.Now.Add(time.Since(known.asked))
		}
		if planned, changed := s.plan(guess, "", want); changed {
			old, next = guess.Marker, planned.text()
		}
	}
	for {
		asked, position := time.Now(), g.position.Load()
		found, err := g.markers.Swap(ctx, s.name, old, next)
		if err != nil {
			return err
		}
		if found.Marker == next && next != old { // what this Locker has just written is no news
			s.adopt(found, asked, position)
			if v := s.known.Load(); v.doubt != "" && v.Cause != "" && time.Now().Before(v.opens) {
				return nil // the store keeps losing data, so the next look goes on
			}
		}
		loss := s.findLoss(found, position)
		if loss != "" {
			doubted := *s.known.Load()
			doubted.doubt = loss
			s.known.Store(&doubted)
		}
		planned, changed := s.plan(found, loss, want)
		if !changed {
			s.adopt(found, asked, position)
			return nil
		} else if ctx.Err() != nil {
			return ctx.Err()
		}
		old, next = found.Marker, planned.text()
	}
}

// findLoss returns the loss that found shows and that its marker does not record yet.
// position is the highest from before the request was sent.
func (s *shard) findLoss(found driver.Evidence, position int64) cause {
	m, known := parse(found.Marker), s.known.Load()
	switch {
	case !m.exists() && (known.exists() || found.Marker != ""):
		return emptied
	case !m.exists():
		return ""
	case !s.guard.continues(m.Epoch, found.Epoch):
		return newEpoch
	case !known.exists() || m.Since > known.Since:
		return ""
	case m.Since < known.Since || m.Count < known.Count || found.Position < min(position, s.guard.position.Load()):
		return restored
	}
	return known.doubt
}

// plan returns the marker that should be stored, and whether it differs from the one found.
func (s *shard) plan(found driver.Evidence, loss cause, want intent) (_ marker, changed bool) {
	g, known, m := s.guard, s.known.Load(), parse(found.Marker)
	before, now := m.text(), storeTime(found)
	switch {
	case loss != "":
		length := max(g.length(m, now), g.length(known.marker, now)) + milliseconds(found.Overlap)
		m.Since, m.Until, m.Cause = max(now, m.Since+1, known.Since+1), max(now+length, m.Until, known.Until), loss
		m.Floor = max(m.Floor, known.Floor, g.highestSequence(now))
		for _, u := range known.Uses {
			if u.Until > max(now, m.usedUntil(u.TTL, u.Owner)) && u.Owner == "" {
				m.addUse(u, now)
			}
		}
	case !m.exists():
		m.Since, m.Until = now, now+milliseconds(max(g.window, g.config.LockDelay-found.Age))
	case known.exists() && m.Since > known.Since: // another Locker came first, and may know less
		m.Until = max(m.Until, m.Since+g.length(known.marker, m.Since)+milliseconds(found.Overlap), known.Until)
		m.Cause, m.Floor = cmp.Or(m.Cause, emptied), max(m.Floor, known.Floor, g.highestSequence(m.Since))
	case m.Cause == "":
		if longest, older := g.peers.olderThan(time.Now().Add(-duration(now - m.Since))); older {
			m.Until, m.Cause = max(m.Until, m.Since+max(longest, g.length(m, m.Since))), emptied
		}
	}
	switch ttl := milliseconds(g.ttl); {
	case want == withdrawUse:
		m.removeUses(func(u use) bool { return u.Owner == g.owner })
	case want == recordUse && m.usedUntil(ttl, g.owner) < now+ttl+milliseconds(g.slack/2):
		m.addUse(use{TTL: ttl, Until: now + ttl + milliseconds(g.slack), Owner: g.owner}, now)
	}
	if m.text() == before {
		return m, false
	}
	m.Epoch, m.Count = found.Epoch, m.Count+1
	return m, true
}

// adopt makes found the view, unless its position shows a loss.
func (s *shard) adopt(found driver.Evidence, asked time.Time, position int64) {
	g, known, m, now := s.guard, s.known.Load(), parse(found.Marker), storeTime(found)
	if m.Since == known.Since && found.Position < min(position, g.position.Load()) {
		return
	}
	v := &view{marker: m, evidence: found, asked: asked, began: known.began, opens: known.opens, floor: max(known.floor, m.Floor)}
	if !g.continues(m.Epoch, found.Epoch) {
		v.doubt = newEpoch
	}
	v.covered = asked.Add(duration(m.usedUntil(milliseconds(g.ttl), g.owner) - now))
	if m.Since != known.Since {
		v.began = time.Now().Add(-duration(now - m.Since))
		g.position.Store(found.Position)
	}
	if m.Since != known.Since || m.Until != known.Until {
		v.opens = time.Now().Add(duration(m.Until - max(now, m.Since))) // a clock that is behind adds nothing
	}
	if found.Now.IsZero() && (m.Since != known.Since || found.Epoch != known.evidence.Epoch) {
		v.floor = max(v.floor, time.Now().UnixMicro()) // a restore may have left no trace
	}
	raise(&g.position, found.Position)
	s.known.Store(v)
	g.peers.report(v.began, m.longest(now))
	if left := time.Until(v.opens); left > 0 && m.Cause != "" && (known.Cause == "" || known.refusal() == nil) {
		g.tasks.Go(func() { // a logger may block
			g.config.Logger.Warn("distlock: the store may have lost locks, so it grants none during a grace period",
				"cause", m.Cause.String(), "left", left.Round(time.Millisecond))
		})
	}
}

// admit returns a number that the sequence must exceed, or an error if the grant must not be used.
func (s *shard) admit(ctx context.Context, granted driver.Evidence, sent time.Time, position int64) (floor int64, _ error) {
	if !s.known.Load().vouchesFor(s.guard, granted, sent, position) {
		answered := time.Now()
		if err := s.turn.Lock(ctx); err != nil {
			return 0, err
		}
		defer s.turn.Unlock()
		// A look that began after the grant shows every loss that came before it.
		if v := s.known.Load(); !v.vouchesFor(s.guard, granted, sent, position) && (!v.asked.After(answered) || !v.current(s.guard)) {
			if err := s.lookInTurn(ctx, recordUse); err != nil {
				return 0, err
			}
		}
	}
	raise(&s.guard.position, granted.Position)
	v := s.known.Load()
	return v.floor, v.refusal()
}

// current reports whether the Locker has nothing to add to the marker.
func (v *view) current(g *Guard) bool {
	_, older := g.peers.olderThan(v.began)
	return v.exists() && v.doubt == "" && time.Until(v.covered) >= g.ttl && (v.Cause != "" || !older)
}

// vouchesFor reports whether the reply to a request shows nothing that the view lacks.
func (v *view) vouchesFor(g *Guard, reply driver.Evidence, sent time.Time, position int64) bool {
	if !v.current(g) || reply.Epoch != v.evidence.Epoch || reply.Position != 0 && reply.Position < position {
		return false
	} else if reply.Marker == v.evidence.Marker {
		return true
	}
	m := parse(reply.Marker)
	return m.samePeriod(v.marker) && (m.Count > v.Count || !v.asked.Before(sent))
}

// refusal returns nil unless the grace period is running.
func (v *view) refusal() error {
	left := time.Until(v.opens)
	if left <= 0 {
		return nil
	}
	return fmt.Errorf("%w, since %v, so its grace period (lock_delay) lets it grant none for another %v",
		ErrPeriod, v.Cause, duration(milliseconds(left)))
}

// ErrPeriod tells a store that answers, but is in a grace period, from one that is down.
var ErrPeriod = fmt.Errorf("%w: it may have lost locks", driver.ErrUnavailable)

// awaitObjections waits out the time that running Lockers have to object to a new marker, unless ctx would end first.
func (v *view) awaitObjections(ctx context.Context) (waited bool) {
	left := time.Until(v.opens)
	deadline, limited := ctx.Deadline()
	if v.Cause != "" || left <= 0 || left > objectionWindow || limited && time.Until(deadline) < left+objectionWindow/10 {
		return false
	}
	tasks.Sleep(ctx, left)
	return true
}

func storeTime(found driver.Evidence) int64 {
	if found.Now.IsZero() {
		return time.Now().UnixMilli()
	}
	return found.Now.UnixMilli()
}

func raise(number *atomic.Int64, to int64) {
	for old := number.Load(); old < to && !number.CompareAndSwap(old, to); {
		old = number.Load()
	}
}
