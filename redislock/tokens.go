package redislock

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"sync"

	"github.com/distlock/distlock/driver"
)

// maxSequence is where Lua's numbers stop being exact.
const maxSequence = 1 << 53

func (s *store) RaiseName(ctx context.Context, held driver.Claim, above int64) error {
	return s.run(ctx, newRaise(held.(*claim), above))
}

func newRaise(c *claim, above int64) *operation {
	return &operation{claim: c, step: stepRaise + strconv.FormatInt(above, 10), durable: above > 0}
}

func (s *store) Raise(ctx context.Context, above int64) (int64, error) {
	// A Cluster has a counter in each slot. The raises run together, so that they are batched.
	tags := s.layout.tags()
	workers := min(len(tags), batchLimit)
	highest, failures := make([]int64, workers), make([]error, workers)
	var raising sync.WaitGroup
	for worker := range workers {
		raising.Go(func() {
			for i := worker; i < len(tags); i += workers {
				op := newRaise(&claim{store: s, keys: s.layout.counterKeys(tags[i])}, above)
				if err := s.run(ctx, op); err != nil {
					failures[worker] = err
					return
				}
				highest[worker] = max(highest[worker], op.result)
			}
		})
	}
	raising.Wait()
	return slices.Max(highest), cmp.Or(failures...)
}
