package joint

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/lazy"
	"github.com/distlock/distlock/internal/listing"
	"github.com/distlock/distlock/internal/turn"
)

// A sighting is one claim as the stores show it, by member.
type sighting map[int]driver.Claimant

// Inspect implements [driver.Inspector].
func (d *Driver) Inspect(ctx context.Context, name string) (claimants []driver.Claimant, _ error) {
	lines := askStores(ctx, d, nil, func(ctx context.Context, store *lazy.Store, _ int) ([]driver.Claimant, error) {
		return store.Inspector.Inspect(ctx, name)
	})
	if err := lines.failure(d); err != nil {
		return nil, err
	}
	var sightings []sighting
	for member, line := range lines {
		for _, claimant := range line.value {
			i := slices.IndexFunc(sightings, func(s sighting) bool { return s.admits(member, claimant) })
			if i < 0 {
				i, sightings = len(sightings), append(sightings, sighting{})
			}
			sightings[i][member] = claimant
		}
	}
	holder := -1
	for i, s := range sightings {
		claimant, holds := s.merge(d)
		claimant.Held = d.policy.holds(len(s), holds, len(lines)-lines.count(always))
		// A claim may hold one store on its way to the next, behind a holder that came earlier.
		claimants = append(claimants, claimant)
		if claimant.Held && (holder < 0 || claimant.Since.Before(claimants[holder].Since)) {
			holder = i
		}
	}
	for i, claimant := range claimants {
		if !claimant.Held || i != holder && !turn.Shares(claimant.Mode, claimants[holder].Mode) {
			claimants[i].Held, claimants[i].HeldSince = false, time.Time{}
		}
	}
	slices.SortStableFunc(claimants, func(a, b driver.Claimant) int { return rank(a) - rank(b) })
	return claimants, nil
}

// rank puts holders before waiters.
func rank(claimant driver.Claimant) int {
	if claimant.Held {
		return 0
	}
	return 1
}

// admits reports whether claimant may be this claim's part in another store. A store may not know the owner yet.
func (s sighting) admits(member int, claimant driver.Claimant) bool {
	for other, part := range s {
		if other == member || part.Owner.PID != 0 && claimant.Owner.PID != 0 && (part.Owner != claimant.Owner || part.Mode != claimant.Mode) {
			return false
		}
	}
	return true
}

// merge describes the claim as a whole, and counts the stores on which it holds.
func (s sighting) merge(d *Driver) (whole driver.Claimant, holds int) {
	var ids []string
	var sequences []int64
	var grants []time.Time
	otherLocks := 0
	for member := range d.members {
		if part, found := s[member]; found {
			if whole.Owner.PID == 0 {
				whole = part
			}
			ids, otherLocks = append(ids, partID(member, part)), max(otherLocks, part.OtherLocks)
			if part.Held {
				holds, sequences = holds+1, append(sequences, part.Sequence)
			}
			if !part.HeldSince.IsZero() {
				grants = append(grants, part.HeldSince)
			}
		}
	}
	// A server of a quorum that answered late may show a greater number of its own for a moment, so the middle one counts.
	slices.Sort(sequences)
	if holds > 0 {
		whole.Sequence = sequences[holds/2]
	}
	whole.ID, whole.OtherLocks, whole.HeldSince = strings.Join(ids, ""), otherLocks, time.Time{}
	// The claim has held since it had enough stores.
	slices.SortFunc(grants, time.Time.Compare)
	if enough := min(holds, d.need); enough > 0 && len(grants) >= enough {
		whole.HeldSince = grants[enough-1]
	}
	return whole, holds
}

func partID(member int, part driver.Claimant) string { return fmt.Sprintf("[%d %q]", member, part.ID) }

// Break implements [driver.Inspector]. It removes those of the holder's parts that are still there.
func (d *Driver) Break(ctx context.Context, name string, holder driver.Claimant) error {
	broken := askStores(ctx, d, nil, func(ctx context.Context, store *lazy.Store, member int) (bool, error) {
		line, err := store.Inspector.Inspect(ctx, name)
		i := slices.IndexFunc(line, func(part driver.Claimant) bool { return part.Held && strings.Contains(holder.ID, partID(member, part)) })
		if err != nil || i < 0 {
			return false, err
		}
		if err = store.Inspector.Break(ctx, name, line[i]); errors.Is(err, driver.ErrLost) {
			return false, nil
		}
		return true, err
	})
	if err := broken.failure(d); err != nil || broken.count(isTrue) > 0 {
		return err
	}
	return driver.ErrLost
}

// List implements [driver.Inspector]. It lists the stores in turn. Any majority of a quorum shows every hold.
func (d *Driver) List(ctx context.Context, prefix string) iter.Seq2[driver.Line, error] {
	return listing.Lines(ctx, d, func(page func([]string) bool) error {
		reached := askStores(ctx, d, always, func(ctx context.Context, store *lazy.Store, _ int) (driver.Inspector, error) {
			_, err := store.Inspector.Inspect(ctx, "0")
			return store.Inspector, err
		})
		if err := reached.failure(d); err != nil {
			return err
		}
		for i, a := range reached {
			if a.err != nil {
				continue
			}
			for line, err := range a.value.List(ctx, prefix) {
				names := []string{line.Name}[:min(len(line.Claimants), 1)]
				if err != nil || !page(names) {
					return d.members[i].explain(err)
				}
			}
		}
		return nil
	})
}
