package filelock

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/gofrs/flock"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
)

// The pause between a waiter's polls starts at minPause. It doubles up to pausePerWaiter for
// each of the Locker's waiters, so that a crowd costs little more than a few waiters do.
const (
	minPause       = 5 * time.Millisecond
	maxPause       = time.Second
	pausePerWaiter = 500 * time.Microsecond
)

// waitFiles counts the metadata files that the waiters of all Lockers keep open. They may have half of
// the process's descriptors. Otherwise they could take every one, and leave none for a grant.
var waitFiles atomic.Int64

// A claim holds the lock while it has a flock on the file that is currently at its path. The
// last holder removes that file, so that unused names take no space, and Break removes it too.
// Grants and removals run under the directory mutex, so no new hold can begin between the
// check for holders and the removal.
type claim struct {
	store    *store
	request  driver.Request
	metadata string
	file     *flock.Flock
	// metadataFile is nil until the claim waits or holds. The lock of a result never has one.
	metadataFile *flock.Flock
	published    bool          // the claim may have created the directory of its metadata
	budgeted     bool          // metadataFile is counted in waitFiles
	pause        time.Duration // positive while the claim is counted in store.waiters

	tried bool
	// writersAhead lists the metadata files of the writers that were waiting at a reader's first try.
	writersAhead []string
}

func (s *store) NewClaim(request driver.Request) (driver.Claim, error) {
	path, err := s.lockFile(request.Name)
	if request.Once {
		path, err = filepath.Join(s.dir, reserved+"once-"+format.Digest(request.Name)), nil
	}
	if err != nil {
		return nil, err
	}
	return &claim{store: s, request: request, metadata: s.metadata.For(request), file: newFlock(path)}, nil
}

func (c *claim) Try(ctx context.Context, wait bool) (driver.Status, error) {
	status, err := c.acquire(ctx, wait)
	switch {
	case err == nil && status.Held:
		c.stopWaiting()
		return status, nil
	case !wait:
		return driver.Status{}, err
	case err == nil:
		err = c.publishWait()
	case errors.Is(err, driver.ErrCapacity):
		// Waiters that kept their descriptors could block each other for ever.
		c.unpublish()
		err = errors.Join(err, c.file.Unlock())
	}
	if c.pause == 0 {
		c.store.waiters.Add(1)
	}
	c.pause = max(minPause, min(2*c.pause, time.Duration(c.store.waiters.Load())*pausePerWaiter, maxPause))
	return driver.Status{Recheck: c.pause}, err
}

func (c *claim) acquire(ctx context.Context, wait bool) (status driver.Status, err error) {
	free, err := c.noWritersAhead()
	if err == nil && free && wait {
		// Poll outside the directory mutex. A waiter that was frozen inside it would block everyone.
		free, err = c.lock()
	}
	if err == nil && free {
		err = c.store.mutex.do(ctx, func() (err error) {
			status, err = c.grantLocked()
			return err
		})
	}
	if err == nil {
		err = c.store.counter.flushIfAhead(status.Sequence)
	}
	return status, err
}

// noWritersAhead reports whether all writers that came before this reader have stopped
// waiting. It is always true for a writer.
func (c *claim) noWritersAhead() (_ bool, err error) {
	if c.request.Shared && !c.tried {
		if c.writersAhead, err = c.store.metadataOf(c.request.Name).find(waitKind(driver.Mode{})); err != nil {
			return false, err
		}
	}
	c.tried, c.writersAhead = true, slices.DeleteFunc(c.writersAhead, removeIfStale)
	return len(c.writersAhead) == 0, nil
}

// lock tries to take the flock. It is safe to call when the claim has the flock already.
func (c *claim) lock() (bool, error) {
	try := c.file.TryLock
	if c.request.Shared {
		try = c.file.TryRLock
	}
	for {
		locked, err := try()
		if locked {
			if err = verify(c.file); errors.Is(err, driver.ErrLost) {
				// The last holder removed the file between our open and our lock.
				if err = c.file.Unlock(); err == nil {
					continue
				}
			}
		}
		if err != nil {
			return false, dirError(err)
		}
		return locked, nil
	}
}

// grantLocked takes the flock and publishes the claim as a holder. It needs the directory mutex.
func (c *claim) grantLocked() (driver.Status, error) {
	status := driver.Status{Held: true, Expires: time.Now().Add(c.store.ttl)}
	if locked, err := c.lock(); !locked {
		return driver.Status{}, err
	}
	locked, err := c.file.Stat()
	if err != nil {
		return driver.Status{}, dirError(err)
	}
	if !c.request.Shared {
		if status.Sequence, err = c.store.counter.next(); err != nil {
			return driver.Status{}, err
		}
	}
	return status, c.publish(holdKind(locked), format.WithHold(c.metadata, status.Sequence, time.Now()))
}

// publish replaces the claim's owner metadata.
func (c *claim) publish(kind, text string) error {
	if c.request.Once {
		return nil
	}
	c.published = true
	metadataFile, err := c.store.metadataOf(c.request.Name).add(kind, text, c.request.Name)
	if err != nil {
		return dirError(err)
	}
	c.unpublish()
	c.metadataFile, c.budgeted = metadataFile, strings.HasPrefix(kind, waiting)
	if c.budgeted {
		waitFiles.Add(1)
	}
	return nil
}

func (c *claim) unpublish() {
	if c.metadataFile != nil {
		discard(c.metadataFile)
	}
	if c.budgeted {
		waitFiles.Add(-1)
	}
	c.metadataFile, c.budgeted = nil, false
}

// publishWait shows the claim as a waiter, once a descriptor can be spared.
func (c *claim) publishWait() error {
	if c.metadataFile != nil || uint64(waitFiles.Load()) >= descriptorLimit()/2 {
		return nil
	}
	return c.publish(waitKind(c.request.Mode), c.metadata)
}

func (c *claim) stopWaiting() {
	if c.pause > 0 {
		c.store.waiters.Add(-1)
	}
	c.pause = 0
}

// verify returns ErrLost unless the locked file is still the one at its path.
func verify(file *flock.Flock) error {
	locked, err := file.Stat()
	var current fs.FileInfo
	if err == nil {
		current, err = os.Stat(file.Path())
	}
	if errors.Is(err, fs.ErrNotExist) || err == nil && !os.SameFile(locked, current) {
		return driver.ErrLost
	}
	return err
}

func (c *claim) Release(ctx context.Context) error {
	c.stopWaiting()
	c.unpublish()
	if c.published {
		defer c.store.metadataOf(c.request.Name).removeIfUnused()
	}
	if !c.file.Locked() && !c.file.RLocked() {
		return nil
	}
	verifyErr := verify(c.file)
	if verifyErr == nil && (!c.store.plainNames || c.request.Once) {
		_ = c.store.mutex.do(ctx, c.removeIfLastLocked) // if the file stays, the next holder reuses it
	}
	if err := c.file.Unlock(); err != nil {
		return err
	}
	return verifyErr
}

// removeIfLastLocked removes the lock file unless other readers hold it. A reader finds that
// out by taking the flock exclusively. The directory mutex keeps a TryLock from mistaking it
// for a writer.
func (c *claim) removeIfLastLocked() error {
	if c.request.Shared {
		if err := c.file.Unlock(); err != nil {
			return err
		}
		if last, err := c.file.TryLock(); !last {
			return err
		}
	}
	err := verify(c.file)
	if err == nil {
		err = os.Remove(c.file.Path())
	}
	return errors.Join(err, c.file.Unlock())
}
