package distlock

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"time"

	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/lazy"
)

const (
	// maxSequence keeps a token within an int64.
	maxSequence = math.MaxInt64 / tokensPerHold
	// raiseTimeout allows for a store that has many counters.
	raiseTimeout = time.Minute
)

// RaiseTokens makes the token of every later lease greater than above, on every name of
// the Locker's prefix and in every process, for as long as the store keeps its data. It never
// lowers tokens, and refuses a number that the store cannot count from. A lock that is
// being granted during the call may still get a lower token.
//
// Every process that uses the store must run a release that has RaiseTokens.
// A store without tokens gives [errors.ErrUnsupported].
func (l *Locker) RaiseTokens(ctx context.Context, above int64) error {
	err := l.request(ctx, raiseTimeout, func(ctx context.Context, store *lazy.Store) error {
		if store.Tokens == nil {
			return failure.Unsupported("tokens that can be raised")
		}
		// The store keeps a sixteenth of its range, so that it has room to count.
		if most := cmp.Or(store.MaxSequence, maxSequence) / 16 * 15 * tokensPerHold; above < 0 || above > most {
			return fmt.Errorf("this store cannot count from there: give a number from 0 to %d", most)
		}
		_, err := store.Tokens.Raise(ctx, above/tokensPerHold)
		return err
	})
	if err != nil {
		return fmt.Errorf("distlock: raise tokens above %d: %w", above, err)
	}
	time.Sleep(handoffWindow) // until then, an earlier grant may be handed off with its low token
	return nil
}
