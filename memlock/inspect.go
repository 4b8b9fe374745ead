package memlock

import (
	"context"
	"iter"
	"strings"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/listing"
)

func (s *store) Inspect(_ context.Context, name string) (queue []driver.Claimant, _ error) {
	memory.Lock()
	defer memory.Unlock()
	if s.fault != nil {
		return nil, s.fault
	}
	for _, c := range memory.queues[key{namespace: s.namespace, name: name}] {
		queue = append(queue, c.Claimant)
	}
	return queue, nil
}

func (s *store) List(ctx context.Context, prefix string) iter.Seq2[driver.Line, error] {
	return listing.Lines(ctx, s, func(page func([]string) bool) error {
		var names []string
		memory.Lock()
		for k := range memory.queues {
			if k.namespace == s.namespace && !k.once && strings.HasPrefix(k.name, prefix) {
				names = append(names, k.name)
			}
		}
		fault := s.fault
		memory.Unlock()
		if fault == nil {
			page(names)
		}
		return fault
	})
}

func (s *store) Break(_ context.Context, name string, holder driver.Claimant) error {
	memory.Lock()
	fault := s.fault
	memory.Unlock()
	if fault != nil {
		return fault
	}
	if !lose(key{namespace: s.namespace, name: name}, func(c *claim) bool { return c.ID == holder.ID }) {
		return driver.ErrLost
	}
	return nil
}
