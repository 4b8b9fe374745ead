package memlock

import (
	"bytes"
	"context"
	"time"

	"github.com/distlock/distlock/driver"
)

type storedResult struct {
	driver.Result
	until time.Time
}

func (s *store) Load(_ context.Context, name string) (driver.Result, error) {
	memory.Lock()
	defer memory.Unlock()
	if found := memory.results[key{s.namespace, name, true}]; s.fault == nil && time.Now().Before(found.until) {
		return driver.Result{Value: bytes.Clone(found.Value), Token: found.Token}, nil
	}
	return driver.Result{}, s.fault
}

func (s *store) Save(_ context.Context, result driver.Result) error {
	memory.Lock()
	defer memory.Unlock()
	k, now := key{s.namespace, result.Key, true}, time.Now()
	if found := memory.results[k]; s.fault == nil && (found.Token <= result.Token || !now.Before(found.until)) {
		memory.results[k] = storedResult{result, now.Add(result.Keep)}
	}
	return s.fault
}

func (s *store) Delete(_ context.Context, name string, token int64) error {
	memory.Lock()
	defer memory.Unlock()
	if k := (key{s.namespace, name, true}); s.fault == nil && memory.results[k].Token <= token {
		delete(memory.results, k)
	}
	return s.fault
}

func (s *store) Sweep(context.Context) (next time.Duration, _ error) {
	memory.Lock()
	defer memory.Unlock()
	for k, found := range memory.results {
		switch left := time.Until(found.until); {
		case k.namespace != s.namespace:
		case left <= 0:
			delete(memory.results, k)
		case next == 0 || left < next:
			next = left
		}
	}
	return next, nil
}
