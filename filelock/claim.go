package filelock

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"time"

	"github.com/gofrs/flock"

	"github.com/distlock/distlock/driver"
)

const pollInterval = 5 * time.Millisecond

// A claim holds when it has locked the file that is now at its path. The holder
// removes that file before it unlocks, so that unused names leave nothing.
type claim struct {
	store *store
	file  *flock.Flock
}

func newClaim(s *store, path string) *claim {
	return &claim{store: s, file: flock.New(path, flock.SetPermissions(0o666))}
}

func (c *claim) Try(ctx context.Context, _ bool) (driver.Status, error) {
	for {
		now := time.Now()
		locked, err := c.file.TryLock()
		if err != nil {
			return driver.Status{}, unusable(err)
		}
		if !locked {
			return driver.Status{Recheck: pollInterval}, nil
		}
		if err := c.verify(); errors.Is(err, driver.ErrLost) {
			// The last holder removed the file between our open and our lock.
			if err := c.file.Unlock(); err != nil {
				return driver.Status{}, unusable(err)
			}
			continue
		} else if err != nil {
			return driver.Status{}, unusable(err)
		}
		sequence, err := c.store.counter.next(ctx)
		return driver.Status{Held: true, Sequence: sequence, Expires: now.Add(c.store.ttl)}, err
	}
}

// verify returns ErrLost unless the locked file is still the one at the path.
func (c *claim) verify() error {
	locked, err := c.file.Stat()
	var current fs.FileInfo
	if err == nil {
		current, err = os.Stat(c.file.Path())
	}
	if errors.Is(err, fs.ErrNotExist) || err == nil && !os.SameFile(locked, current) {
		return driver.ErrLost
	}
	return err
}

func (c *claim) Release(context.Context) error {
	if !c.file.Locked() {
		return nil
	}
	verdict := c.verify()
	if verdict == nil && !c.store.verbatim {
		_ = os.Remove(c.file.Path()) // a file that stays is only used again
	}
	if err := c.file.Unlock(); err != nil {
		return err
	}
	return verdict
}
