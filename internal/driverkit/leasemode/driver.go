package leasemode

import (
	"context"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/driverkit/result"
)

// A Store is what all of a backend's modes share.
type Store interface {
	driver.Results
	driver.Tokens
}

// A Driver adds a backend's results and tokens to the driver of package leases.
type Driver struct {
	driver.Driver
	results limitedResults
}

// NewDriver returns a Driver whose results and locks share a pool of that many connections.
func NewDriver(locks driver.Driver, store Store, conns int) Driver {
	return Driver{locks, limitedResults{store, make(chan struct{}, max(conns-1, 1))}}
}

// Info implements [driver.Driver].
func (d Driver) Info() driver.Info {
	info := d.Driver.Info()
	info.Results, info.Tokens, info.Guarantees.ResultBytes = d.results, d.results, result.Large
	return info
}

// limitedResults leaves a connection for renewals, however slow the table of results is.
type limitedResults struct {
	Store
	inFlight chan struct{}
}

func limit[T any](ctx context.Context, r limitedResults, call func() (T, error)) (none T, _ error) {
	select {
	case r.inFlight <- struct{}{}:
		defer func() { <-r.inFlight }()
		return call()
	case <-ctx.Done():
		return none, ctx.Err()
	}
}

func (r limitedResults) Load(ctx context.Context, key string) ([]byte, error) {
	return limit(ctx, r, func() ([]byte, error) { return r.Store.Load(ctx, key) })
}

func (r limitedResults) LoadResult(ctx context.Context, key string) (driver.Result, error) {
	return limit(ctx, r, func() (driver.Result, error) { return r.Store.LoadResult(ctx, key) })
}

func (r limitedResults) Save(ctx context.Context, kept driver.Result) error {
	_, err := limit(ctx, r, func() (struct{}, error) { return struct{}{}, r.Store.Save(ctx, kept) })
	return err
}

func (r limitedResults) Sweep(ctx context.Context) (time.Duration, error) {
	return limit(ctx, r, func() (time.Duration, error) { return r.Store.Sweep(ctx) })
}
