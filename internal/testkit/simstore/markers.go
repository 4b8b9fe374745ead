package simstore

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/distlock/distlock/driver"
)

// Flush removes the claims and the marker. Counters and results stay.
func (s *Queues) Flush() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.queues, s.evidence.Marker = map[key][]*claim{}, ""
}

// ResetCounters makes every name count from 0 again.
func (s *Queues) ResetCounters() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sequences, s.floor = map[key]int64{}, 0
}

// NewEpoch is what a restart or a promotion shows.
func (s *Queues) NewEpoch() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.evidence.Epoch += "+"
}

// Backup returns a function that takes away the claims made since, and brings back the marker.
func (s *Queues) Backup() (restore func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	evidence, holders := s.evidence, map[*claim]bool{}
	for queue := range maps.Values(s.queues) {
		for _, c := range queue {
			holders[c] = c.Held
		}
	}
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.evidence.Marker, s.evidence.Position = evidence.Marker, evidence.Position
		for k, queue := range s.queues {
			s.queues[k] = slices.DeleteFunc(queue, func(c *claim) bool { return !holders[c] })
		}
	}
}

func (*session) Shards(context.Context) ([]string, error) { return []string{""}, nil }

func (*session) Continues(_, _ string) bool { return false }

func (s *session) Swap(ctx context.Context, _, old, next string) (driver.Evidence, error) {
	return send(ctx, s.link.next("marker"), &s.mu, func() (driver.Evidence, error) {
		if s.evidence.Marker == old {
			s.evidence.Marker = next
		}
		found := s.evidence
		found.Now = time.Now().Add(-5 * time.Hour) // the store's clock need not agree with the Lockers'
		return found, nil
	})
}
