package filelock

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/gofrs/flock"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/note"
	"github.com/distlock/distlock/internal/result"
)

const pollInterval = 5 * time.Millisecond

// A claim holds when it has locked the file that is now at its path. The last
// holder removes that file, so that unused names leave nothing, and so does
// Break. Grants and removals are under the guard, so a removal never hits a
// hold that its check did not see.
type claim struct {
	store   *store
	request driver.Request
	note    string
	file    *flock.Flock
	// noteFile is nil until the claim waits or holds, and always for Once.
	noteFile *flock.Flock

	tried bool
	// writersAhead are the notes of the writers that a reader found waiting at its first try.
	writersAhead []string
}

func (s *store) NewClaim(request driver.Request) (driver.Claim, error) {
	path, err := s.lockFile(request.Name)
	if request.Once {
		path, err = filepath.Join(s.dir, reserved+"once-"+result.Digest(request.Name)), nil
	}
	if err != nil {
		return nil, err
	}
	return &claim{store: s, request: request, note: s.notes.For(request), file: newFlock(path)}, nil
}

func (c *claim) Try(ctx context.Context, wait bool) (status driver.Status, err error) {
	free, err := c.pastWriters()
	if err == nil && free && wait {
		// A waiter polls without the guard, which would stay shut if it were stopped there.
		free, err = c.lock()
	}
	if err == nil && free {
		err = c.store.guard.do(ctx, func() (err error) {
			status, err = c.grant()
			return err
		})
	}
	if err != nil || status.Held {
		return status, err
	}
	if wait && c.noteFile == nil {
		err = c.publish(waitKind(c.request.Mode), c.note)
	}
	return driver.Status{Recheck: pollInterval}, err
}

// pastWriters reports whether no writer that came before this reader still waits.
func (c *claim) pastWriters() (_ bool, err error) {
	if c.request.Shared && !c.tried {
		if c.writersAhead, err = c.store.notesOf(c.request.Name).find(waitKind(driver.Mode{})); err != nil {
			return false, err
		}
	}
	c.tried, c.writersAhead = true, slices.DeleteFunc(c.writersAhead, abandoned)
	return len(c.writersAhead) == 0, nil
}

// lock is repeatable.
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
			return false, unusable(err)
		}
		return locked, nil
	}
}

// grant runs under the guard.
func (c *claim) grant() (driver.Status, error) {
	status := driver.Status{Held: true, Expires: time.Now().Add(c.store.ttl)}
	if locked, err := c.lock(); !locked {
		return driver.Status{}, err
	}
	locked, err := c.file.Stat()
	if err != nil {
		return driver.Status{}, unusable(err)
	}
	text := c.note
	if !c.request.Shared {
		if status.Sequence, err = advance(filepath.Join(c.store.dir, counterFile)); err != nil {
			return driver.Status{}, err
		}
		text = note.WithSequence(text, status.Sequence)
	}
	return status, c.publish(holdKind(locked), text)
}

// publish replaces the claim's note.
func (c *claim) publish(kind, note string) error {
	if c.request.Once {
		return nil
	}
	noteFile, err := c.store.notesOf(c.request.Name).add(kind, note, c.request.Name)
	if err != nil {
		return unusable(err)
	}
	if c.noteFile != nil {
		discard(c.noteFile)
	}
	c.noteFile = noteFile
	return nil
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
	if c.noteFile != nil {
		discard(c.noteFile)
		c.noteFile = nil
		defer c.store.notesOf(c.request.Name).tidy()
	}
	if !c.file.Locked() && !c.file.RLocked() {
		return nil
	}
	verdict := verify(c.file)
	if verdict == nil && (!c.store.verbatim || c.request.Once) {
		_ = c.store.guard.do(ctx, c.removeIfLast) // a file that stays is only used again
	}
	if err := c.file.Unlock(); err != nil {
		return err
	}
	return verdict
}

// removeIfLast runs under the guard, so no TryLock takes it for a writer.
func (c *claim) removeIfLast() error {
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
