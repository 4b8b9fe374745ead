package memo

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/tasks"
)

const (
	maxKeep = 100 * 365 * 24 * time.Hour
	// saveGrace is how long saving is still tried after the function's context has ended.
	saveGrace = 2 * time.Second
)

// A Key is one result together with the lock that guards it. It serves one call.
type Key struct {
	*Store
	Name string
	// Err is a mistake in the name or the options, or says that the store keeps no results.
	Err error
	// Try is set for a caller that does not wait. Otherwise Wait bounds the wait, unless it is 0.
	Try  bool
	Wait time.Duration
	// WithLock is Locker.Do on the key's lock, with the current Try and Wait.
	WithLock func(ctx context.Context, fn func(ctx context.Context, token int64) error) error
}

// Once is once.Do, or once.TryDo if Try is set.
func (k *Key) Once(ctx context.Context, keep time.Duration, fn func(context.Context) ([]byte, error)) ([]byte, error) {
	if err := k.prepare(keep); err != nil {
		return nil, err
	}
	var made []byte
	stored, err := k.loadWithoutLock(ctx)
	if stored == nil && err == nil {
		stored, made, err = k.produce(ctx, keep, fn)
	}
	if errors.Is(err, failure.ErrLocked) && stored == nil { // the holder may only be reading a result
		k.Try = true
		stored, _ = k.loadWithoutLock(ctx)
	}
	if stored == nil {
		return nil, err
	}
	kept, unreadable := format.DecodeResult(stored, k.limit())
	if made == nil {
		return kept, k.wrap(unreadable)
	}
	return made, failure.Join(err, k.wrap(unreadable))
}

// Update waits for the key's lock, gives fn the value that is kept or nil, and keeps
// what fn returns in its place. An error from fn leaves the value as it is.
func (k *Key) Update(ctx context.Context, keep time.Duration, fn func(ctx context.Context, kept []byte) ([]byte, error)) error {
	if err := k.prepare(keep); err != nil {
		return err
	}
	return k.WithLock(ctx, func(ctx context.Context, token int64) error {
		value, err := k.load(ctx)
		if value != nil {
			value, err = format.DecodeResult(value, k.limit())
		}
		if err != nil {
			return k.wrap(err)
		}
		if value, err = fn(ctx, value); err != nil {
			return err
		}
		return k.save(ctx, format.EncodeResult(value, k.limit()), token, keep)
	})
}

// Forget is once.Forget.
func (k *Key) Forget(ctx context.Context) error {
	if k.Err != nil {
		return k.wrap(k.Err)
	}
	return k.WithLock(ctx, func(ctx context.Context, token int64) error {
		stored, err := k.load(ctx)
		if stored == nil || err != nil {
			return k.wrap(err)
		}
		err = k.retry(ctx, func(call context.Context) error { return k.Conn.Current().Results.Delete(call, k.Name, token) })
		if err == nil {
			stored, err = k.load(ctx)
		}
		if err == nil && stored != nil {
			err = errors.New("the store still has the result, whose token is greater than today's: " +
				"if the store was restored or replaced, raise its tokens")
		}
		return k.wrap(err)
	})
}

func (k *Key) wrap(err error) error { return failure.Wrap("once", k.Name, err) }

func (k *Key) prepare(keep time.Duration) error {
	if k.Err != nil {
		return k.wrap(k.Err)
	} else if keep <= 0 {
		return k.wrap(fmt.Errorf("a result cannot be kept for %v: give a positive time", keep))
	}
	k.startSweeping()
	return nil
}

// loadWithoutLock lets repeated calls read a result without waiting for each other.
// It returns an error only if the read used up the caller's wait. After any other
// failure the caller goes on to the lock, which reports the cause.
func (k *Key) loadWithoutLock(ctx context.Context) ([]byte, error) {
	if ctx.Err() != nil || k.Serving.Err() != nil {
		return nil, nil
	}
	began := time.Now()
	bounded, cancel := context.WithTimeout(ctx, min(k.Config.Timeout, cmp.Or(k.Wait, k.Config.Timeout)))
	defer cancel()
	stored, err := k.loadOnce(bounded, k.Name)
	left := k.Wait - time.Since(began)
	usedUp := k.Wait > 0 && left <= 0
	if err != nil && (tasks.Ended(ctx) || k.Try && tasks.Ended(bounded) || usedUp) {
		return nil, k.wrap(failure.Join(failure.OfContext(ctx), failure.AsOutage(err)))
	}
	k.Try, k.Wait = k.Try || usedUp, max(left, 0)
	return stored, nil
}

// produce looks again under the lock, and runs fn if there is still no result. made is nil unless fn succeeded.
func (k *Key) produce(ctx context.Context, keep time.Duration, fn func(context.Context) ([]byte, error)) (stored, made []byte, err error) {
	err = k.WithLock(ctx, func(ctx context.Context, token int64) error {
		var err error
		if stored, err = k.load(ctx); err != nil || stored != nil {
			return k.wrap(err)
		}
		value, err := fn(ctx)
		if err != nil {
			return err
		}
		made = value
		if made == nil {
			made = []byte{}
		}
		stored = format.EncodeResult(made, k.limit())
		return k.save(ctx, stored, token, keep)
	})
	return stored, made, err
}

// load reads the result under the lock. "Not found" is returned only if the lock was still held after the read.
func (k *Key) load(ctx context.Context) (stored []byte, err error) {
	reading := ctx
	if k.Try || k.Wait > 0 { // this caller does not wait through an outage
		var cancel context.CancelFunc
		reading, cancel = context.WithTimeout(ctx, k.Config.Timeout)
		defer cancel()
	}
	err = k.retry(reading, func(call context.Context) (err error) {
		stored, err = k.loadOnce(call, k.Name)
		return err
	})
	switch {
	case stored == nil && ctx.Err() != nil:
		return nil, failure.Join(failure.OfContext(ctx), err)
	case failure.IsContextError(err):
		return nil, failure.AsOutage(err)
	}
	return stored, err
}

// save goes on a little after ctx has ended, since the work is done. The token
// stops a late result from replacing a newer one.
func (k *Key) save(ctx context.Context, stored []byte, token int64, keep time.Duration) error {
	keep = min(max(keep, time.Millisecond), maxKeep)
	began := time.Now()
	saving, cancel := context.WithCancel(k.Life)
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(saveGrace, cancel) })()
	err := k.retry(saving, func(call context.Context) error {
		return k.Conn.Current().Results.Save(call, driver.Result{Key: k.Name, Value: stored, Token: token, Keep: keep})
	})
	if failure.IsContextError(err) {
		err = failure.AsOutage(err)
	}
	if err != nil {
		return k.wrap(fmt.Errorf("the function ran, but its result may not be kept: %w", err))
	}
	k.saved(keep, time.Since(began))
	return nil
}
