package redislock

import (
	"cmp"
	"context"
	"sync"

	"github.com/distlock/distlock/driver"
)

// maxSequence is where Lua's numbers stop being exact.
const maxSequence = 1 << 53

func (s *store) RaiseName(ctx context.Context, held driver.Claim, above int64) error {
	return s.run(ctx, &operation{claim: held.(*claim), kind: raise, above: above})
}

func (s *store) Raise(ctx context.Context, above int64) (highest int64, _ error) {
	// A Cluster has a counter in each slot. The raises run together, so that they are batched.
	tags := s.layout.tags()
	ops, failures := make([]operation, len(tags)), make([]error, min(len(tags), batchLimit))
	var raising sync.WaitGroup
	for worker := range failures {
		raising.Go(func() {
			for i := worker; i < len(tags) && failures[worker] == nil; i += len(failures) {
				ops[i] = operation{claim: &claim{store: s, keys: s.layout.counterKeys(tags[i])}, kind: raise, above: above}
				failures[worker] = s.run(ctx, &ops[i])
			}
		})
	}
	raising.Wait()
	if err := cmp.Or(failures...); err != nil {
		return 0, err
	}
	for i := range ops {
		highest = max(highest, ops[i].result)
	}
	return highest, nil
}
