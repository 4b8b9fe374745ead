// Package filelock keeps locks in a directory, for the processes of one machine.
//
// The URL is file:///DIR, on a local file system. The operating system frees a
// killed holder's lock at once, but a frozen holder keeps it. Waiters poll, so
// they are served in no particular order, but a waiting writer holds back later readers.
package filelock

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/escape"
	"github.com/distlock/distlock/internal/lockurl"
	"github.com/distlock/distlock/internal/note"
	"github.com/distlock/distlock/internal/result"
)

func init() { distlock.Register("file", open) }

const maxFileNameBytes = 255

// What a directory has beside its locks.
const (
	reserved    = ".distlock-"
	counterFile = reserved + "sequence"
	// The guard is a file of its own, since on Windows a lock bars even its owner's other handles.
	guardFile  = counterFile + ".lock"
	notesDir   = reserved + "claims"
	resultsDir = reserved + "results"
)

// Windows lets nobody read a file that is locked, remove one that is open, or flush a directory.
const onWindows = runtime.GOOS == "windows"

type store struct {
	dir string
	// verbatim says that names are file names, which other programs may use too.
	verbatim bool
	ttl      time.Duration
	guard    guard
	notes    note.Writer
}

func open(ctx context.Context, target driver.URL, config driver.Config) (driver.Driver, error) {
	if err := lockurl.RefuseRest(target.Params); err != nil {
		return nil, err
	}
	host := strings.ToLower(strings.Join(target.Hosts, ","))
	if host != "" && host != "localhost" || target.Path == "" {
		return nil, errors.New("a file URL needs an absolute directory after three slashes, such as file:///var/lock/myapp")
	}
	dir := filepath.FromSlash(target.Path)
	if filepath.VolumeName(dir[1:]) != "" {
		dir = dir[1:] // file:///C:/locks
	}
	dir = filepath.Join(dir, escape.Segment(config.Prefix))
	s := &store{
		dir: dir, verbatim: config.Prefix == "", ttl: config.TTL, notes: note.NewWriter(config.Owner),
		guard: guard{path: filepath.Join(dir, guardFile), turn: make(chan struct{}, 1)},
	}
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return nil, unusable(err)
	}
	err := s.guard.do(ctx, func() error {
		_, err := advance(filepath.Join(dir, counterFile))
		return err
	})
	if err != nil {
		return nil, err
	}
	return s, nil
}

func unusable(err error) error {
	return fmt.Errorf("the lock directory must exist and be writable for this user: %w", err)
}

func (s *store) Info() driver.Info {
	return driver.Info{TTL: s.ttl, Inspector: s, Results: results{filepath.Join(s.dir, resultsDir), s.guard}, Guarantees: driver.Guarantees{
		AcrossProcesses: true, Fencing: true, Readers: true, Inspection: !onWindows, ResultBytes: result.Large,
	}}
}

// lockFile is where the lock on name is.
func (s *store) lockFile(name string) (string, error) {
	if !s.verbatim {
		// A hash fits any file system's limits, and survives one that folds case.
		return filepath.Join(s.dir, result.Digest(name)+".lock"), nil
	}
	if !filepath.IsLocal(name) || strings.ContainsAny(name, "/\\\x00") || name == "." || strings.HasPrefix(name, reserved) || len(name) > maxFileNameBytes {
		return "", fmt.Errorf("%w: with an empty prefix it must be a plain file name that does not start with %s", driver.ErrInvalidName, reserved)
	}
	return filepath.Join(s.dir, name), nil
}

// Renew has nothing to extend. It finds out whether someone has removed the file.
func (s *store) Renew(_ context.Context, claims []driver.Claim) []driver.Renewal {
	results := make([]driver.Renewal, len(claims))
	for i, c := range claims {
		results[i] = driver.Renewal{Expires: time.Now().Add(s.ttl), Err: verify(c.(*claim).file)}
	}
	return results
}

func (*store) Close(context.Context) error { return nil }
