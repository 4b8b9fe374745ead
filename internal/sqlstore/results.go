package sqlstore

import (
	"context"
	"time"

	"github.com/distlock/distlock/driver"
)

func limit[T any](ctx context.Context, d *Driver, call func() (T, error)) (none T, _ error) {
	select {
	case d.results <- struct{}{}:
		defer func() { <-d.results }()
		return call()
	case <-ctx.Done():
		return none, ctx.Err()
	}
}

// Load implements [driver.Results].
func (d *Driver) Load(ctx context.Context, key string) ([]byte, error) {
	kept, err := d.LoadResult(ctx, key)
	return kept.Value, err
}

// LoadResult implements [driver.Tokens].
func (d *Driver) LoadResult(ctx context.Context, key string) (driver.Result, error) {
	return limit(ctx, d, func() (driver.Result, error) { return d.Server.LoadResult(ctx, key) })
}

// Save implements [driver.Results].
func (d *Driver) Save(ctx context.Context, kept driver.Result) error {
	_, err := limit(ctx, d, func() (struct{}, error) { return struct{}{}, d.Server.Save(ctx, kept) })
	return err
}

// Sweep implements [driver.Results].
func (d *Driver) Sweep(ctx context.Context) (time.Duration, error) {
	return limit(ctx, d, func() (time.Duration, error) { return d.Server.Sweep(ctx) })
}

// Raise implements [driver.Tokens].
func (d *Driver) Raise(ctx context.Context, above int64, _ driver.Claim) (int64, error) {
	return d.raise(ctx, above)
}
