package locktest

import (
	"context"
	"testing"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
)

// OpenWithResults returns a Locker whose locks are those of url, and whose
// results pass through what wrap returns. limit is its Guarantees().ResultBytes.
func OpenWithResults(t testing.TB, url string, limit int, wrap func(driver.Results) driver.Results) *distlock.Locker {
	t.Helper()
	store := rewired{Driver: Open(t, url).Driver()}
	store.info = store.Driver.Info()
	store.info.Guarantees.ResultBytes = limit
	if wrap != nil {
		store.info.Results = wrap(store.info.Results)
	}
	return New(t, func(context.Context, driver.Config) (driver.Driver, error) { return store, nil })
}

type rewired struct {
	driver.Driver
	info driver.Info
}

func (r rewired) Info() driver.Info         { return r.info }
func (rewired) Close(context.Context) error { return nil }

// HookedResults calls BeforeLoad and BeforeSave, if they are set. An error from one is the store's answer.
type HookedResults struct {
	driver.Results
	BeforeLoad, BeforeSave func() error
}

// Around is a wrap for [OpenWithResults].
func (h HookedResults) Around(results driver.Results) driver.Results {
	h.Results = results
	return h
}

// Load implements [driver.Results].
func (h HookedResults) Load(ctx context.Context, key string) (driver.Result, error) {
	if h.BeforeLoad != nil {
		if err := h.BeforeLoad(); err != nil {
			return driver.Result{}, err
		}
	}
	return h.Results.Load(ctx, key)
}

// Save implements [driver.Results].
func (h HookedResults) Save(ctx context.Context, result driver.Result) error {
	if h.BeforeSave != nil {
		if err := h.BeforeSave(); err != nil {
			return err
		}
	}
	return h.Results.Save(ctx, result)
}
