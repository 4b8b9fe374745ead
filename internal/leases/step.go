package leases

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
)

// An action is what a step does. The steps for one record are applied in this order.
type action uint8

const (
	release action = iota
	revoke         // removes another Locker's entry
	sweep          // changes no entry of its own
	renew
	try
)

// A step is one claim's business with its record, which may take several attempts. The driver's
// mutex guards it. Once done is set, it keeps its result and is never sent again.
type step struct {
	claim  *claim
	action action
	wait   bool

	conflicts int  // attempts that were not applied
	evicts    bool // the entries ahead of the claim's are to be removed

	done      bool
	status    driver.Status
	contested bool
	err       error
}

func (s *step) endLocked(status driver.Status, err error) {
	if !s.done {
		s.done, s.status, s.err = true, status, err
	}
}

// An update is an edit, and the steps that it carries out.
type update struct {
	Edit
	parts []part
}

// A part is one step's share of an update.
type part struct {
	*step
	change int // its index in Changes
	// tombstoneUntil is what the claim's was before, and joinUntil what it is until the update is answered.
	tombstoneUntil, joinUntil int64
}

// planLocked turns steps on one record into an update.
func planLocked(steps []*step, deadline int64) *update {
	newest := slices.MaxFunc(steps, func(a, b *step) int { return cmp.Compare(a.claim.seen.now, b.claim.seen.now) })
	seen := newest.claim.seen
	u := &update{Edit: Edit{Key: steps[0].claim.key, Seen: seen.record, SeenAt: time.UnixMicro(seen.now)}}
	gone := 0
	for _, s := range steps {
		if s.evicts {
			gone = seen.place(s.claim.id)
		}
	}
	// Each removal names its deadline, so it spares an entry that has been renewed since.
	for place, e := range seen.entries {
		if (e.Deadline <= seen.now || place < gone) && len(u.Changes) < batchLimit {
			u.Changes = append(u.Changes, Change{Entry: Entry{ID: e.ID, Deadline: e.Deadline}})
		}
	}
	for _, s := range steps {
		c := s.claim
		p := part{step: s, change: len(u.Changes), tombstoneUntil: c.tombstoneUntil}
		u.KeepUntil = max(u.KeepUntil, c.tombstoneUntil)
		// If a crash undoes a release, the entry comes back unused, and expires.
		// A blocked entry must not come back, because it would hide the holder behind it.
		u.Durable = u.Durable || s.action != release && s.action != sweep || c.tombstoneUntil != 0 || c.wasBlocked
		c.planned = max(deadline, c.planned+1)
		own := Entry{ID: c.id, Deadline: c.planned, Mode: c.mode, Metadata: c.metadata}
		switch s.action {
		case release:
			u.Changes = append(u.Changes, Change{Entry: Entry{ID: c.id}})
		case revoke:
			u.Changes, u.Broken = append(u.Changes, Change{Entry: Entry{ID: c.id}}), append(u.Broken, c.id)
		case renew:
			own.Metadata = format.WithHold(c.metadata, c.sequence, c.grantedAt)
			u.Changes, u.Renews = append(u.Changes, Change{Entry: own}), true
		case try:
			if c.blocked {
				own.Metadata = strings.TrimSuffix(c.metadata, "}") + blockedField
			}
			c.tombstoneUntil = max(deadline, seen.keepUntil+1, u.KeepUntil+1)
			u.Changes = append(u.Changes, Change{Entry: own, JoinUntil: c.tombstoneUntil, Wait: s.wait})
		}
		p.joinUntil = c.tombstoneUntil
		u.parts = append(u.parts, p)
	}
	return u
}

// answeredLocked notes that the part's join can no longer land. An earlier one still can,
// unless the update was applied.
func (p part) answeredLocked(applied bool) {
	switch c := p.claim; {
	case c.tombstoneUntil != p.joinUntil: // a later Try has been sent
	case applied:
		c.tombstoneUntil = 0
	default:
		c.tombstoneUntil = p.tombstoneUntil
	}
}

// finishLocked judges a step by the record that its edit has left. It
// leaves the step undone if another attempt, which knows more, can do better.
func (d *Driver) finishLocked(p part, after *snapshot, sent time.Time) {
	c, place, tick := p.claim, after.place(p.claim.id), d.options.Tick
	c.written = c.written || place >= 0
	if p.done {
		return
	}
	left := func(e Entry) time.Duration { return time.Duration(e.Deadline-after.now) * time.Microsecond }
	present := place >= 0 && left(after.entries[place]) > 0
	if present {
		own := after.entries[place]
		// The store began after sent, and its clock was then at most a tick past the reading.
		c.deadline, c.asked, c.evidence = own.Deadline, sent, after.evidence
		c.expires = sent.Add(min(after.waited+left(own)-tick, d.config.TTL))
	}
	switch {
	case p.action == sweep, p.action == release && (!c.granted || after.record.Found[p.change]):
		p.endLocked(driver.Status{}, nil)
	case after.err != nil:
		p.endLocked(driver.Status{}, after.err)
	case p.action == revoke && after.record.Found[p.change]:
		p.endLocked(driver.Status{}, nil)
	case present && place < after.holders():
		c.handedUntil, p.contested = min(c.handedUntil, after.now), after.record.Contested
		if p.action == try && c.mode.Shared {
			d.alignLocked(c, after)
		}
		p.endLocked(driver.Status{Held: true, Expires: c.expires, Sequence: after.record.Sequence}, nil)
	case present && after.now <= c.handedUntil:
		// A crash has undone the release that handed the hold over. Nobody uses the entries that it has brought back.
		p.evicts = true
	case p.action != try: // the entry is gone, or the store has gone back to before the grant
		p.endLocked(driver.Status{}, driver.ErrLost)
	case after.hasExpired(): // the next attempt removes those entries
	case present: // nobody announces that an entry has expired, so the claim looks again then
		first := slices.MinFunc(after.entries[:place], func(a, b Entry) int { return cmp.Compare(a.Deadline, b.Deadline) })
		c.pace.observe(after.turnsBefore(place))
		p.endLocked(driver.Status{Recheck: max(left(first)-tick, tick/10, time.Millisecond)}, nil)
	default:
		if after.blocks(c.mode) && !p.wait {
			p.endLocked(driver.Status{}, nil)
		}
	}
}

// alignLocked counts a new shared hold as no younger than the Locker's others on that name, so that
// all are renewed in one request. Each request costs the server as much as the record is long.
func (d *Driver) alignLocked(c *claim, after *snapshot) {
	for _, e := range after.entries {
		other := d.claims[e.ID]
		if other != nil && other.granted && other.expires.Before(c.expires) && time.Until(other.expires) > d.config.TTL*2/3 {
			c.expires = other.expires
		}
	}
}
