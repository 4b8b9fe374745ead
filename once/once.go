// Package once runs a function once for a key, among all the processes that
// share a store, and gives its result to everyone who asks again.
//
// A crash between the function's effect and the saving of its result runs the
// function again. docs/once.md shows how a unique key closes that gap.
package once

import (
	"context"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/memo"
)

// ErrTooLarge means that the function returned more than the Locker's
// Guarantees().ResultBytes. It has run, and does not run again while the key is kept.
var ErrTooLarge = format.ErrTooLarge

// Do returns the result that is kept for key. If there is none, it waits for the
// key's lock, looks again, runs fn, and keeps what fn returns for the time keep.
// A fn that fails, panics or is killed leaves the key free.
//
// A key is any 1 to 1,024 bytes, and has nothing to do with the lock of that
// name. fn's context is as in [distlock.Locker.Do].
//
// If fn succeeded in this call, its result is returned, and is not nil, even
// together with an error: [ErrTooLarge], [distlock.ErrLost] if another may have run
// too, or the reason why the result could not be saved. A store that keeps no
// results gives [errors.ErrUnsupported].
func Do(ctx context.Context, locker *distlock.Locker, key string, keep time.Duration,
	fn func(context.Context) ([]byte, error), options ...distlock.LockOption) ([]byte, error) {
	return memo.KeyOf(locker.Mutex, key, options...).Once(ctx, keep, fn)
}

// TryDo is [Do], but returns [distlock.ErrLocked] while another caller runs fn for the key.
func TryDo(ctx context.Context, locker *distlock.Locker, key string, keep time.Duration,
	fn func(context.Context) ([]byte, error), options ...distlock.LockOption) ([]byte, error) {
	k := memo.KeyOf(locker.Mutex, key, options...)
	k.Try = true
	return k.Once(ctx, keep, fn)
}

// Forget removes the result that is kept for key, so that the next [Do] runs its
// function again. It first waits for a function that is running for the key. A key
// without a result is no error.
func Forget(ctx context.Context, locker *distlock.Locker, key string) error {
	return memo.KeyOf(locker.Mutex, key).Forget(ctx)
}
