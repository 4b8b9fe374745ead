package redislock

import (
	"context"
	"slices"

	"github.com/distlock/distlock/driver"
)

func (s *store) Renew(ctx context.Context, claims []driver.Claim) []driver.Renewal {
	results := make([]driver.Renewal, len(claims))
	byNode, confirmation := map[string][]*operation{}, s.confirm()
	for i, c := range claims {
		results[i].Err = driver.ErrUnavailable
		if primary, address, err := s.primary(ctx, c.(*claim).hold); err == nil {
			byNode[address] = append(byNode[address], &operation{claim: c.(*claim), kind: renewal, node: primary, index: i})
		}
	}

	// Renewals bypass the batcher, so that a stalled acquisition cannot delay them.
	answered, expected := make(chan []*operation, len(claims)/batchLimit+len(byNode)), 0
	for _, due := range byNode {
		expected += len(due)
		s.tasks.Go(func() {
			if s.layout.clustered {
				_, _ = s.markers.shardOf(ctx, due[0].node) // a slot may have moved to a node whose marker is not watched yet
			}
			for ops := range slices.Chunk(due, batchLimit) {
				if ctx.Err() == nil {
					s.send(ctx, ops[0].node, ops)
					answered <- ops
				}
			}
		})
	}
	for expected > 0 {
		select {
		case <-ctx.Done():
			s.reloadTopology(ctx, ctx.Err())
			return results
		case ops := <-answered:
			expected -= len(ops)
			for _, op := range ops {
				from, err := op.sent, op.err
				if err == nil && op.result == 0 {
					err = driver.ErrLost
				} else if err == nil {
					from, err = confirmation.validFrom(ctx, op.sent)
				}
				results[op.index] = driver.Renewal{Expires: from.Add(s.config.TTL), Err: err}
			}
		}
	}
	return results
}
