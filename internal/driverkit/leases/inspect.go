package leases

import (
	"context"
	"iter"
	"strings"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/driverkit/ownermeta"
)

// Inspect implements [driver.Inspector].
func (d *Driver) Inspect(ctx context.Context, name string) ([]driver.Claimant, error) {
	current, err := d.read(ctx, []string{d.key(name, false)})
	if err != nil {
		return nil, err
	}
	return current[0].claimants()
}

// List implements [driver.Inspector].
func (d *Driver) List(ctx context.Context, prefix string) iter.Seq2[driver.Line, error] {
	return func(yield func(driver.Line, error) bool) {
		seen := map[string]bool{} // a store's scan may repeat a key
		for page := (Reply{}); ; {
			var err error
			if page, err = d.list(ctx, d.key(prefix, false), page.Next); !yield(driver.Line{}, err) || err != nil {
				return
			}
			for _, record := range page.Records {
				line := driver.Line{Name: strings.TrimPrefix(record.Key, d.key("", false))}
				line.Claimants, err = newSnapshot(record.Key, record, page).claimants()
				if !seen[line.Name] && !yield(line, err) || err != nil {
					return
				}
				seen[line.Name] = true
			}
			if page.Next == "" {
				return
			}
		}
	}
}

func (d *Driver) list(ctx context.Context, prefix, cursor string) (Reply, error) {
	return d.call(ctx, -1, func() (Reply, error) { return d.store.List(ctx, prefix, cursor) })
}

// Break implements [driver.Inspector].
func (d *Driver) Break(ctx context.Context, name string, holder driver.Claimant) error {
	if strings.ContainsAny(holder.ID, " \n") { // no entry has such an id, and it could match across fields
		return driver.ErrLost
	}
	s := &step{claim: d.newClaim(d.key(name, false), holder.ID), action: revoke}
	d.submit(ctx, s)
	return s.err
}

func (s *snapshot) claimants() ([]driver.Claimant, error) {
	q := s.live(s.now)
	line, holders := make([]driver.Claimant, len(q.entries)), q.holders()
	for i, e := range q.entries {
		line[i] = ownermeta.Read([]byte(e.Metadata))
		line[i].ID, line[i].Mode, line[i].Held = e.ID, e.Mode, i < holders
	}
	return line, s.err
}
