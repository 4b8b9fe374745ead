package joint

import (
	"context"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/lazy"
)

// LoadResult implements [driver.Tokens]. Of several results, the one with the greatest token counts.
func (d *Driver) LoadResult(ctx context.Context, key string) (newest driver.Result, _ error) {
	found := askStores(ctx, d, always, func(ctx context.Context, store *lazy.Store, _ int) (driver.Result, error) {
		return store.Tokens.LoadResult(ctx, key)
	})
	if err := found.failure(d); err != nil {
		return newest, err
	}
	for _, a := range found {
		if a.err == nil && a.value.Value != nil && (newest.Value == nil || a.value.Token > newest.Token) {
			newest = a.value
		}
	}
	return newest, nil
}

// Load implements [driver.Results].
func (d *Driver) Load(ctx context.Context, key string) ([]byte, error) {
	kept, err := d.LoadResult(ctx, key)
	return kept.Value, err
}

// Save implements [driver.Results].
func (d *Driver) Save(ctx context.Context, result driver.Result) error {
	save := func(ctx context.Context, store *lazy.Store, _ int) ([]byte, error) {
		return nil, store.Results.Save(ctx, result)
	}
	if !result.Forget {
		return askStores(ctx, d, always, save).failure(d)
	}
	// A server that was left out would bring the result back. Nothing is removed
	// unless all answer, or a repeated Forget would find no result and report success.
	load := func(ctx context.Context, store *lazy.Store, _ int) ([]byte, error) {
		return store.Results.Load(ctx, result.Key)
	}
	if err := askStores(ctx, d, nil, load).firstFailure(); err != nil {
		return err
	}
	return askStores(ctx, d, nil, save).firstFailure()
}

// Sweep implements [driver.Results].
func (d *Driver) Sweep(ctx context.Context) (next time.Duration, _ error) {
	swept := askStores(ctx, d, nil, func(ctx context.Context, store *lazy.Store, _ int) (time.Duration, error) {
		return store.Results.Sweep(ctx)
	})
	for _, a := range swept {
		next = least(next, a.value)
	}
	return next, swept.failure(d)
}
