package filelock

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/listing"
)

func (s *store) Inspect(ctx context.Context, name string) ([]driver.Claimant, error) {
	path, err := s.lockFile(name)
	if err != nil {
		return nil, err
	}
	holders, err := s.holders(name, path)
	if err == nil && len(holders) == 0 && s.plainNames {
		err = s.mutex.do(ctx, func() (err error) {
			if holders, err = s.holders(name, path); err == nil && len(holders) == 0 {
				holders, err = foreignHolder(path)
			}
			return err
		})
	}
	if err != nil {
		return nil, err
	}
	waiters, err := s.claimants(name, waiting)
	return append(holders, waiters...), err
}

func (s *store) holders(name, path string) ([]driver.Claimant, error) {
	locked, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	holders, err := s.claimants(name, holdKind(locked))
	for i := range holders {
		holders[i].Held, holders[i].OtherLocks = true, len(holders)-1 // readers share the file that Break removes
	}
	return holders, err
}

// claimants returns the live claims of one kind, in the order in which they asked for the lock.
func (s *store) claimants(name, kind string) (claimants []driver.Claimant, _ error) {
	paths, err := s.metadataOf(name).find(kind)
	for _, path := range paths {
		text, _, live, err := readMetadata(path)
		if err != nil {
			return nil, err
		} else if live {
			claimant := format.ReadMetadata([]byte(text))
			claimant.ID = filepath.Base(path)
			claimants = append(claimants, claimant)
		}
	}
	slices.SortStableFunc(claimants, func(a, b driver.Claimant) int { return a.Since.Compare(b.Since) })
	return claimants, err
}

// foreignHolder detects another program's flock by taking the lock for an instant, since flock
// has no call that only tests it.
func foreignHolder(path string) ([]driver.Claimant, error) {
	probe := openFlock(path)
	free, err := probe.TryLock()
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err != nil:
		return nil, dirError(err)
	case free:
		return nil, probe.Unlock()
	}
	return []driver.Claimant{{Held: true, Foreign: true}}, nil
}

func (s *store) List(ctx context.Context, prefix string) iter.Seq2[driver.Line, error] {
	return listing.Lines(ctx, s, func(page func([]string) bool) error {
		if s.plainNames {
			return listing.ErrNoPrefix
		}
		for dir, err := range walk(ctx, filepath.Join(s.dir, claimsDir)) {
			var name string
			if err == nil {
				name, err = metadataDir(dir).lockName()
			}
			if err != nil {
				return err
			}
			var names []string
			if name != "" && strings.HasPrefix(name, prefix) {
				names = []string{name}
			}
			if !page(names) {
				break
			}
		}
		return nil
	})
}

// lockName returns the name of the lock that d belongs to, or "" if it has no live claim.
func (d metadataDir) lockName() (string, error) {
	paths, err := d.find("")
	for _, path := range paths {
		if _, name, live, err := readMetadata(path); live || err != nil {
			return name, err
		}
	}
	d.removeIfUnused()
	return "", err
}

// Break removes the lock file, since a flock cannot be taken from its owner. The next claim
// locks a new file, and the old holder notices the removal at its next renewal.
func (s *store) Break(ctx context.Context, name string, holder driver.Claimant) error {
	if s.plainNames {
		return fmt.Errorf("%w: with an empty prefix other programs may lock this file, "+
			"and would never learn that it was broken; stop the holder instead", errors.ErrUnsupported)
	}
	path, err := s.lockFile(name)
	if err != nil {
		return err
	}
	return s.mutex.do(ctx, func() error {
		holders, err := s.holders(name, path)
		switch {
		case err != nil:
			return err
		case !slices.ContainsFunc(holders, func(c driver.Claimant) bool { return c.ID == holder.ID }):
			return driver.ErrLost
		case len(holders)-1 > holder.OtherLocks:
			return errors.New("nothing was broken, because more readers have joined and would lose the lock too; " +
				"inspect the lock again")
		}
		return os.Remove(path)
	})
}
