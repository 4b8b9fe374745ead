package memlock

import (
	"context"
	"iter"
	"strings"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/listing"
)

func (s *store) Inspect(_ context.Context, name string) (line []driver.Claimant, _ error) {
	memory.Lock()
	defer memory.Unlock()
	for _, c := range memory.lines[key{space: s.space, name: name}] {
		line = append(line, c.Claimant)
	}
	return line, nil
}

func (s *store) List(ctx context.Context, prefix string) iter.Seq2[driver.Line, error] {
	return listing.Lines(ctx, s, func(page func([]string) bool) error {
		var names []string
		memory.Lock()
		for k := range memory.lines {
			if k.space == s.space && !k.once && strings.HasPrefix(k.name, prefix) {
				names = append(names, k.name)
			}
		}
		memory.Unlock()
		page(names)
		return nil
	})
}

func (s *store) Break(_ context.Context, name string, holder driver.Claimant) error {
	if !lose(key{space: s.space, name: name}, func(c *claim) bool { return c.ID == holder.ID }) {
		return driver.ErrLost
	}
	return nil
}
