package leases

import (
	"context"
	"iter"
	"strings"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
)

// Inspect implements [driver.Inspector].
func (d *Driver) Inspect(ctx context.Context, name string) ([]driver.Claimant, error) {
	key, err := d.Key(name, false)
	if err != nil {
		return nil, err
	}
	records, err := d.readShared(ctx, key)
	if err != nil {
		return nil, err
	}
	return records[key].claimants()
}

func (d *Driver) readByKey(ctx context.Context, keys []string) (map[string]*snapshot, error) {
	current, err := d.read(ctx, keys)
	records := map[string]*snapshot{}
	for i, record := range current {
		records[keys[i]] = record
	}
	return records, err
}

// List implements [driver.Inspector].
func (d *Driver) List(ctx context.Context, prefix string) iter.Seq2[driver.Line, error] {
	root, start := d.root+"lock/", prefix
	if d.options.Alias != nil {
		root, start = aliasRoot, ""
	}
	return func(yield func(driver.Line, error) bool) {
		seen := map[string]bool{} // a store's scan may repeat a key
		for page := (Reply{}); ; {
			var err error
			if page, err = d.list(ctx, root+start, page.Next); !yield(driver.Line{}, err) || err != nil {
				return
			}
			for _, record := range page.Records {
				line := driver.Line{Name: strings.TrimPrefix(record.Key, root)}
				if d.options.Alias != nil {
					_, field, _ := strings.Cut(record.Value, nameField)
					field, _, _ = strings.Cut(field, `"`)
					line.Name, _ = format.Unescape(field)
					if line.Name == "" || !strings.HasPrefix(line.Name, prefix) {
						continue
					}
				}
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
	key, err := d.Key(name, false)
	if err != nil {
		return err
	}
	s := &step{claim: d.newClaim(key, holder.ID), action: revoke}
	d.submit(ctx, s)
	return s.err
}

// Claimants returns the claims of a record that was read at the time now.
func Claimants(record Record, now time.Time) ([]driver.Claimant, error) {
	return newSnapshot(record.Key, record, Reply{Now: now}).claimants()
}

func (s *snapshot) claimants() ([]driver.Claimant, error) {
	q := s.live(s.now)
	line, holders := make([]driver.Claimant, len(q.entries)), q.holders()
	for i, e := range q.entries {
		line[i] = format.ReadMetadata([]byte(e.Metadata))
		line[i].ID, line[i].Mode, line[i].Held = e.ID, e.Mode, i < holders && !strings.HasSuffix(e.Metadata, blockedField)
	}
	return line, s.err
}
