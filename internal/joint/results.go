package joint

import (
	"context"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/lazy"
)

// Load implements [driver.Results]. Of several results, the one with the greatest token counts.
func (d *Driver) Load(ctx context.Context, key string) (newest driver.Result, _ error) {
	found := askStores(ctx, d, always, func(ctx context.Context, store *lazy.Store, _ int) (driver.Result, error) {
		return store.Results.Load(ctx, key)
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

// Save implements [driver.Results].
func (d *Driver) Save(ctx context.Context, result driver.Result) error {
	return askStores(ctx, d, always, func(ctx context.Context, store *lazy.Store, _ int) (struct{}, error) {
		return struct{}{}, store.Results.Save(ctx, result)
	}).failure(d)
}

// Delete implements [driver.Results]. A server that was left out would bring the result back. Nothing
// is removed unless all answer, or a repeated once.Forget would find no result and report success.
func (d *Driver) Delete(ctx context.Context, key string, token int64) error {
	err := d.onEveryStore(ctx, func(ctx context.Context, results driver.Results) error {
		_, err := results.Load(ctx, key)
		return err
	})
	if err != nil {
		return err
	}
	return d.onEveryStore(ctx, func(ctx context.Context, results driver.Results) error {
		return results.Delete(ctx, key, token)
	})
}

// onEveryStore waits for a slow server until the deadline, and returns the first failure.
func (d *Driver) onEveryStore(ctx context.Context, call func(context.Context, driver.Results) error) error {
	untilDeadline := patience{linger: d.config.Timeout, life: d.life}
	onResults := onStore(d, func(ctx context.Context, store *lazy.Store, _ int) (struct{}, error) {
		return struct{}{}, call(ctx, store.Results)
	})
	for _, a := range ask(ctx, d, untilDeadline, nil, onResults) {
		if a.err != nil {
			return a.err
		}
	}
	return nil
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
