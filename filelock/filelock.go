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
	"sync/atomic"
	"syscall"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/lockurl"
	"github.com/distlock/distlock/internal/tasks"
)

func init() { distlock.Register("file", open) }

const maxFileNameBytes = 255

// The entries that a directory has in addition to its lock files.
const (
	reserved    = ".distlock-"
	counterFile = reserved + "sequence"
	// The mutex has its own file, because on Windows a lock blocks even its owner's other handles.
	mutexFile  = counterFile + ".lock"
	claimsDir  = reserved + "claims"
	resultsDir = reserved + "results"
)

// Windows cannot read a locked file, remove an open file, or flush a directory.
const onWindows = runtime.GOOS == "windows"

var guarantees = driver.Guarantees{AcrossProcesses: true, Fencing: true, Readers: true, Inspection: !onWindows, ResultBytes: format.LargeResult}

type store struct {
	dir string
	// plainNames is set if lock names are used as file names, so that other programs can lock them too.
	plainNames bool
	ttl        time.Duration
	mutex      dirMutex
	counter    counter
	waiters    atomic.Int64
	metadata   format.MetadataWriter
}

func open(target driver.URL, config driver.Config) (*driver.Connector, error) {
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
	dir = filepath.Join(dir, format.Escape(config.Prefix))
	s := &store{
		dir: dir, plainNames: config.Prefix == "", ttl: config.TTL, metadata: format.NewMetadataWriter(config.Owner),
		mutex: dirMutex{path: filepath.Join(dir, mutexFile), local: tasks.NewMutex()}, counter: counter(filepath.Join(dir, counterFile)),
	}
	return &driver.Connector{Guarantees: guarantees, Connect: s.connect}, nil
}

// connect proves that the directory can be written and locked.
func (s *store) connect(ctx context.Context) (driver.Driver, error) {
	if err := os.MkdirAll(s.dir, 0o777); err != nil {
		return nil, dirError(err)
	}
	return s, s.mutex.do(ctx, func() error {
		_, err := s.counter.next()
		return err
	})
}

func (s *store) Info() driver.Info {
	info := driver.Info{TTL: s.ttl, Results: s.results(), Tokens: s, Guarantees: guarantees}
	if !onWindows {
		info.Inspector = s
	}
	return info
}

// lockFile returns the path of the lock file for name.
func (s *store) lockFile(name string) (string, error) {
	if !s.plainNames {
		// A hash fits the limits of any file system, and stays distinct on one that ignores case.
		return filepath.Join(s.dir, format.Digest(name)+".lock"), nil
	}
	if !filepath.IsLocal(name) || strings.ContainsAny(name, "/\\\x00") || name == "." ||
		strings.HasPrefix(name, reserved) || len(name) > maxFileNameBytes {
		return "", fmt.Errorf("%w: with an empty prefix it must be a plain file name that does not start with %s", driver.ErrInvalidName, reserved)
	}
	return filepath.Join(s.dir, name), nil
}

// Renew only checks that each lock file is still in place, since a flock does not expire.
func (s *store) Renew(_ context.Context, claims []driver.Claim) []driver.Renewal {
	results := make([]driver.Renewal, len(claims))
	for i, c := range claims {
		results[i] = driver.Renewal{Expires: time.Now().Add(s.ttl), Err: verify(c.(*claim).file)}
	}
	return results
}

func (*store) Close(context.Context) error { return nil }

func outOfDescriptors(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
}

// dirError explains an error of the file system.
func dirError(err error) error {
	if outOfDescriptors(err) {
		return fmt.Errorf("%w: each lock needs two file descriptors, "+
			"so raise the limit (ulimit -n): %w", driver.ErrCapacity, err)
	}
	return fmt.Errorf("the lock directory must exist and be writable for this user: %w", err)
}
