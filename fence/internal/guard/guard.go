// Package guard has the rule that every fence applies, whatever its client.
package guard

import (
	"errors"
	"fmt"

	"github.com/distlock/distlock/internal/format"
)

var (
	// ErrStale is exported by package fence.
	ErrStale = errors.New("stale fencing token")
	// ErrNoTransaction is for a nil transaction.
	ErrNoTransaction = errors.New("the transaction is nil: give the one that makes the writes")
)

// Check refuses token if it is older than the newest one of name. record must
// raise the stored token to this one, never lower it, and return what is stored.
// It is not called for a bad name or token.
func Check(name string, token int64, record func() (newest int64, err error)) error {
	if err := check(name, token, record); err != nil {
		return fmt.Errorf("distlock: fence %.80q: %w", name, err)
	}
	return nil
}

func check(name string, token int64, record func() (int64, error)) error {
	if err := format.CheckName(name); err != nil {
		return err
	}
	if token <= 0 {
		return fmt.Errorf("%d is not a fencing token: take it from an exclusive lease, with Token or with distlock.TokenFrom and the lock's name; "+
			"readers, permits and stores without fencing have none", token)
	}
	newest, err := record()
	if err == nil && newest != token {
		return fmt.Errorf("%w: %d is older than %d, so a later holder has been here; if the lock's store was restored or replaced, raise its tokens as docs/fencing.md says",
			ErrStale, token, newest)
	}
	return err
}
