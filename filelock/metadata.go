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
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/turn"
)

// A metadataDir holds the owner metadata of one name's holders and waiters, a file for each.
// Mutual exclusion does not depend on it. A file never changes, and is live while its owner
// has a flock on it. No path is used twice, so anyone may remove a file that is not locked.
type metadataDir string

func (s *store) metadataOf(name string) metadataDir {
	return metadataDir(filepath.Join(s.dir, claimsDir, format.Digest(name)))
}

const waiting = "wait-"

func waitKind(mode driver.Mode) string { return waiting + turn.Tag(mode) + "-" }

// holdKind puts the lock file's inode in the name of a holder's metadata, so that the metadata
// no longer matches once that lock file is removed.
func holdKind(locked fs.FileInfo) string { return fmt.Sprintf("hold-%d-", inode(locked)) }

func (d metadataDir) add(kind, text, name string) (*flock.Flock, error) {
	for {
		// Retry if another process removes the directory while it is empty, or the file before it is locked.
		if err := os.MkdirAll(string(d), 0o777); err != nil && !errors.Is(err, fs.ErrExist) {
			return nil, err
		}
		metadataFile := openFlock(filepath.Join(string(d), kind+rand.Text()))
		err := os.WriteFile(metadataFile.Path(), []byte(text+"\n"+name), 0o666)
		var locked bool
		if err == nil {
			locked, err = metadataFile.TryLock()
		}
		if locked {
			if err = verify(metadataFile); err == nil {
				return metadataFile, nil
			}
		}
		discard(metadataFile)
		if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, driver.ErrLost) {
			return nil, err
		}
	}
}

// openFlock never creates the file.
func openFlock(path string) *flock.Flock { return flock.New(path, flock.SetFlag(os.O_RDONLY)) }

// discard unlocks and removes a metadata file. It ignores errors, because the next process to
// find a stale file removes it.
func discard(metadataFile *flock.Flock) {
	_ = metadataFile.Unlock()
	_ = os.Remove(metadataFile.Path())
}

// removeIfStale removes a metadata file that nobody has locked, and reports whether the file
// was stale or missing.
func removeIfStale(path string) bool {
	probe := openFlock(path)
	free, err := probe.TryRLock()
	if free {
		// Remove before unlocking. Otherwise an owner could lock and verify the file just before it goes.
		_ = os.Remove(path)
		discard(probe)
	}
	return free || errors.Is(err, fs.ErrNotExist)
}

// find returns the paths of the files whose names start with kind, including stale ones.
func (d metadataDir) find(kind string) (paths []string, _ error) {
	entries, err := os.ReadDir(string(d))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, dirError(err)
	}
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), kind) {
			paths = append(paths, filepath.Join(string(d), entry.Name()))
		}
	}
	return paths, nil
}

// removeIfUnused removes the directory and its stale files, unless it has a live file.
func (d metadataDir) removeIfUnused() {
	if os.Remove(string(d)) == nil {
		return
	}
	paths, _ := d.find("") // the next claim's release tries again
	for _, path := range paths {
		if !removeIfStale(path) {
			return
		}
	}
	_ = os.Remove(string(d))
}

// readMetadata returns the owner metadata and the lock's name, or live == false for a stale file.
func readMetadata(path string) (text, name string, live bool, _ error) {
	if removeIfStale(path) {
		return "", "", false, nil
	}
	content, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return "", "", false, nil
	} else if err != nil {
		return "", "", false, dirError(err)
	}
	text, name, live = strings.Cut(string(content), "\n")
	return text, name, live, nil
}
