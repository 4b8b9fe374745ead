package driver

import "context"

// Tokens lets the core raise a store's tokens, and compare them with those of another store.
type Tokens interface {
	// Raise makes the Sequence of every later grant greater than above, on every name of the prefix, also
	// for claims that are queued already, and as durably as the store keeps its sequences. It never lowers
	// a counter, and skips few numbers beyond above, so that a raise above 0 changes nothing.
	// It returns a number that is at least every Sequence granted so far.
	Raise(ctx context.Context, above int64) (highest int64, err error)

	// RaiseName is Raise for the name of held, which is a claim of this driver that holds. It may cover other names too.
	RaiseName(ctx context.Context, held Claim, above int64) error
}
