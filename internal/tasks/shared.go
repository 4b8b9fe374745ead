package tasks

import (
	"context"
	"time"
)

// Shared returns a function whose concurrent callers share one call of send, and all get its result.
// send has up to limit inputs, and a context that ends after timeout or with life.
func Shared[In, Out any](
	life context.Context, group *Group, limit int, timeout time.Duration, send func(context.Context, []In) (Out, error),
) func(context.Context, In) (Out, error) {
	type request struct {
		input  In
		output Out
		err    error
	}
	b := &Batcher[*request]{Limit: limit, OvertakeAfter: time.Second, Tasks: group}
	b.Send = func(_ context.Context, requests []*request) {
		ctx, cancel := context.WithTimeout(life, timeout)
		defer cancel()
		inputs := make([]In, len(requests))
		for i, r := range requests {
			inputs[i] = r.input
		}
		output, err := send(ctx, inputs)
		for _, r := range requests {
			r.output, r.err = output, err
		}
	}
	return func(ctx context.Context, input In) (none Out, _ error) {
		r := &request{input: input}
		if err := b.Do(ctx, r); err != nil {
			return none, err
		}
		return r.output, r.err
	}
}
