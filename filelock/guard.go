package filelock

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gofrs/flock"

	"github.com/distlock/distlock/driver"
)

// A guard makes a few system calls one step for all who share a directory:
// a grant, or a check and the removal or replacement that depends on it.
// Nobody polls, flushes or waits under it.
type guard struct {
	path string
	turn chan struct{} // spares the goroutines of one Locker from polling
}

func (g guard) do(ctx context.Context, step func() error) error {
	select {
	case g.turn <- struct{}{}:
		defer func() { <-g.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	file := newFlock(g.path)
	if _, err := file.TryLockContext(ctx, 200*time.Microsecond); ctx.Err() != nil && err != nil {
		return fmt.Errorf("%w: a stopped process may be holding %s: %w", driver.ErrUnavailable, g.path, err)
	} else if err != nil {
		return unusable(err)
	}
	return errors.Join(step(), file.Unlock())
}

func newFlock(path string) *flock.Flock { return flock.New(path, flock.SetPermissions(0o666)) }
