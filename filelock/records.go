package filelock

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/gofrs/flock"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/result"
	"github.com/distlock/distlock/internal/turn"
)

// records is the directory that says who holds and waits for one name. Exclusion
// does not depend on it. A record is a file that never changes, and counts while
// its owner has it locked. No path is used twice, so anyone may remove one that
// is not locked.
type records string

func (s *store) recordsOf(name string) records {
	return records(filepath.Join(s.dir, recordsDir, result.Digest(name)))
}

const waiting = "wait-"

func waitKind(mode driver.Mode) string { return waiting + turn.Tag(mode) + "-" }

// holdKind ties a record to the very file that is locked, so it lapses with that file's removal.
func holdKind(locked fs.FileInfo) string { return fmt.Sprintf("hold-%d-", inode(locked)) }

func (r records) add(kind, note, name string) (*flock.Flock, error) {
	for {
		// Another may remove the directory while it is empty, or the record before it is locked.
		if err := os.MkdirAll(string(r), 0o777); err != nil && !errors.Is(err, fs.ErrExist) {
			return nil, err
		}
		record := openFlock(filepath.Join(string(r), kind+rand.Text()))
		err := os.WriteFile(record.Path(), []byte(note+"\n"+name), 0o666)
		var locked bool
		if err == nil {
			locked, err = record.TryLock()
		}
		if locked {
			if err = verify(record); err == nil {
				return record, nil
			}
		}
		discard(record)
		if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, driver.ErrLost) {
			return nil, err
		}
	}
}

// openFlock never creates the file.
func openFlock(path string) *flock.Flock { return flock.New(path, flock.SetFlag(os.O_RDONLY)) }

// discard cannot fail in a way that matters: whoever finds the record next removes it.
func discard(record *flock.Flock) {
	_ = record.Unlock()
	_ = os.Remove(record.Path())
}

// abandoned reports whether a record no longer counts, and if so removes it.
func abandoned(path string) bool {
	probe := openFlock(path)
	free, err := probe.TryRLock()
	if free {
		// First, or an owner that is about to lock it would not see it go.
		_ = os.Remove(path)
		discard(probe)
	}
	return free || errors.Is(err, fs.ErrNotExist)
}

// find returns the paths of the records whose names start with kind, abandoned ones too.
func (r records) find(kind string) (paths []string, _ error) {
	entries, err := os.ReadDir(string(r))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, unusable(err)
	}
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), kind) {
			paths = append(paths, filepath.Join(string(r), entry.Name()))
		}
	}
	return paths, nil
}

// tidy removes the directory, with what killed processes left, unless it is in use.
func (r records) tidy() {
	if os.Remove(string(r)) == nil {
		return
	}
	paths, _ := r.find("") // the next claim's release tries again
	for _, path := range paths {
		if !abandoned(path) {
			return
		}
	}
	_ = os.Remove(string(r))
}

// readRecord reports false for a record that does not count.
func readRecord(path string) (note, name string, counts bool, _ error) {
	if abandoned(path) {
		return "", "", false, nil
	}
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return "", "", false, nil
	}
	note, name, counts = strings.Cut(string(text), "\n")
	return note, name, counts, err
}
