package filelock

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gofrs/flock"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/tasks"
)

// A dirMutex makes a few system calls atomic for all processes that share a directory. It
// guards each grant, and each check together with the removal or replacement that depends on
// it. Nothing may poll, flush or wait while it is held.
type dirMutex struct {
	path  string
	local tasks.Mutex // queues the goroutines of one Locker, so that only one of them polls
}

func (m dirMutex) do(ctx context.Context, step func() error) error {
	if err := m.local.Lock(ctx); err != nil {
		return err
	}
	defer m.local.Unlock()
	file := newFlock(m.path)
	if _, err := file.TryLockContext(ctx, 200*time.Microsecond); ctx.Err() != nil && err != nil {
		return fmt.Errorf("%w: a stopped process may be holding %s: %w", driver.ErrUnavailable, m.path, err)
	} else if err != nil {
		return dirError(err)
	}
	return errors.Join(step(), file.Unlock())
}

func newFlock(path string) *flock.Flock { return flock.New(path, flock.SetPermissions(0o666)) }
