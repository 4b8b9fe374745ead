package driver

import (
	"context"
	"time"
)

// Results keeps what package once remembers. Its keys are 1 to 1,024 bytes, and
// unrelated to the names of locks. The core retries after [ErrUnavailable].
type Results interface {
	// Load returns the Value and the Token that are kept under key. Value is nil if there is no result,
	// if it has expired, or on an error. Load sees every Save and Delete that has succeeded, through any Locker.
	Load(ctx context.Context, key string) (Result, error)

	// Save keeps a result as durably as the store can, unless the key has one
	// with a greater token that has not expired. That is no error.
	Save(ctx context.Context, result Result) error

	// Delete removes the result under key as durably as Save keeps one, unless it has a greater token. That is no error.
	Delete(ctx context.Context, key string, token int64) error

	// Sweep removes expired results, whoever saved them. It returns how soon it
	// has more to do, or 0 if no result is left or the store removes them itself.
	Sweep(ctx context.Context) (next time.Duration, err error)
}

// A Result is one value to keep.
type Result struct {
	Key string
	// Value is not empty, and at most one byte longer than Guarantees.ResultBytes.
	Value []byte
	// Token is that of the lease under which the value was made.
	Token int64
	// Keep is 1 ms to 100 years, counted on the server's clock. It may be rounded up.
	Keep time.Duration
}
