package redislock

import (
	"context"
	"slices"

	"github.com/distlock/distlock/driver"
)

// Renew bypasses the batcher, so that a stalled acquisition cannot delay it.
func (s *store) Renew(ctx context.Context, claims []driver.Claim) []driver.Renewal {
	byNode, places, confirmation := map[string][]*operation{}, map[*operation]int{}, s.confirm()
	for i, c := range claims {
		if primary, address, err := s.primary(ctx, c.(*claim).hold); err == nil {
			op := &operation{claim: c.(*claim), step: stepRenew, durable: true, node: primary}
			byNode[address], places[op] = append(byNode[address], op), i
		}
	}
	answered := make(chan *operation, len(places))
	for _, due := range byNode {
		s.tasks.Go(func() {
			if s.layout.clustered {
				// A slot may have moved to a node whose marker is not watched yet.
				_, _ = s.markers.shardOf(ctx, due[0].node)
			}
			for ops := range slices.Chunk(due, batchLimit) {
				s.send(ctx, ops[0].node, ops)
				for _, op := range ops {
					answered <- op
				}
			}
		})
	}
	results := slices.Repeat([]driver.Renewal{{Err: driver.ErrUnavailable}}, len(claims))
	for range places {
		select {
		case <-ctx.Done():
			s.reloadTopology(ctx, ctx.Err())
			return results
		case op := <-answered:
			from, err := op.sent, op.err
			if err == nil && op.result == 0 {
				err = driver.ErrLost
			} else if err == nil {
				from, err = confirmation.validFrom(ctx, op.sent)
			}
			results[places[op]] = driver.Renewal{Expires: from.Add(s.config.TTL), Err: err}
		}
	}
	return results
}
