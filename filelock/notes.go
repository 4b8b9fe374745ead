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

// notes is the directory that says who holds and waits for one name. Exclusion
// does not depend on it. A note is a file that never changes, and counts while
// its owner has it locked. No path is used twice, so anyone may remove one that
// is not locked.
type notes string

func (s *store) notesOf(name string) notes {
	return notes(filepath.Join(s.dir, notesDir, result.Digest(name)))
}

const waiting = "wait-"

func waitKind(mode driver.Mode) string { return waiting + turn.Tag(mode) + "-" }

// holdKind ties a note to the very file that is locked, so it lapses with that file's removal.
func holdKind(locked fs.FileInfo) string { return fmt.Sprintf("hold-%d-", inode(locked)) }

func (n notes) add(kind, note, name string) (*flock.Flock, error) {
	for {
		// Another may remove the directory while it is empty, or the note before it is locked.
		if err := os.MkdirAll(string(n), 0o777); err != nil && !errors.Is(err, fs.ErrExist) {
			return nil, err
		}
		noteFile := openFlock(filepath.Join(string(n), kind+rand.Text()))
		err := os.WriteFile(noteFile.Path(), []byte(note+"\n"+name), 0o666)
		var locked bool
		if err == nil {
			locked, err = noteFile.TryLock()
		}
		if locked {
			if err = verify(noteFile); err == nil {
				return noteFile, nil
			}
		}
		discard(noteFile)
		if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, driver.ErrLost) {
			return nil, err
		}
	}
}

// openFlock never creates the file.
func openFlock(path string) *flock.Flock { return flock.New(path, flock.SetFlag(os.O_RDONLY)) }

// discard cannot fail in a way that matters: whoever finds the note next removes it.
func discard(noteFile *flock.Flock) {
	_ = noteFile.Unlock()
	_ = os.Remove(noteFile.Path())
}

// abandoned reports whether a note no longer counts, and if so removes it.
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

// find returns the paths of the notes whose names start with kind, abandoned ones too.
func (n notes) find(kind string) (paths []string, _ error) {
	entries, err := os.ReadDir(string(n))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, unusable(err)
	}
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), kind) {
			paths = append(paths, filepath.Join(string(n), entry.Name()))
		}
	}
	return paths, nil
}

// tidy removes the directory, with what killed processes left, unless it is in use.
func (n notes) tidy() {
	if os.Remove(string(n)) == nil {
		return
	}
	paths, _ := n.find("") // the next claim's release tries again
	for _, path := range paths {
		if !abandoned(path) {
			return
		}
	}
	_ = os.Remove(string(n))
}

// readNote reports false for a note that does not count.
func readNote(path string) (note, name string, counts bool, _ error) {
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
