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
func (d *Driver) Load(ctx context.Context, key string) (driver.Result, error) {
	return limit(ctx, d, func() (driver.Result, error) { return d.Server.Load(ctx, key) })
}

// Save implements [driver.Results].
func (d *Driver) Save(ctx context.Context, kept driver.Result) error {
	_, err := limit(ctx, d, func() (struct{}, error) { return struct{}{}, d.Server.Save(ctx, kept) })
	return err
}

// Delete implements [driver.Results].
func (d *Driver) Delete(ctx context.Context, key string, token int64) error {
	_, err := limit(ctx, d, func() (struct{}, error) { return struct{}{}, d.Server.Delete(ctx, key, token) })
	return err
}

// Sweep implements [driver.Results].
func (d *Driver) Sweep(ctx context.Context) (time.Duration, error) {
	return limit(ctx, d, func() (time.Duration, error) { return d.Server.Sweep(ctx) })
}

// Raise implements [driver.Tokens].
func (d *Driver) Raise(ctx context.Context, above int64) (int64, error) {
	return d.raise(ctx, above)
}

// RaiseName implements [driver.Tokens].
func (d *Driver) RaiseName(ctx context.Context, _ driver.Claim, above int64) error {
	_, err := d.Raise(ctx, above)
	return err
}
