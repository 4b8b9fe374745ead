// Package filelock keeps locks in a directory, for the processes of one machine.
//
// The URL is file:///DIR, on a local file system. The operating system frees a
// killed holder's lock at once, but a frozen holder keeps it. Waiters poll, so
// they are served in no particular order.
package filelock

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/escape"
	"github.com/distlock/distlock/internal/lockurl"
)

func init() { distlock.Register("file", open) }

const maxFileNameBytes = 255

type store struct {
	dir string
	// verbatim says that names are file names, which other programs may use too.
	verbatim bool
	ttl      time.Duration
	counter  *counter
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
	s := &store{dir: dir, verbatim: config.Prefix == "", ttl: config.TTL, counter: newCounter(dir)}
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return nil, unusable(err)
	}
	if _, err := s.counter.next(ctx); err != nil {
		return nil, err
	}
	return s, nil
}

func unusable(err error) error {
	return fmt.Errorf("the lock directory must exist and be writable for this user: %w", err)
}

func (s *store) Info() driver.Info {
	return driver.Info{TTL: s.ttl, Guarantees: driver.Guarantees{AcrossProcesses: true, Fencing: true}}
}

func (s *store) NewClaim(request driver.Request) (driver.Claim, error) {
	file := request.Name
	if !s.verbatim {
		// A hash fits any file system's limits, and survives one that folds case.
		file = fmt.Sprintf("%x.lock", sha256.Sum256([]byte(file)))
	} else if !filepath.IsLocal(file) || strings.ContainsAny(file, "/\\\x00") || file == "." || strings.HasPrefix(file, counterFile) || len(file) > maxFileNameBytes {
		return nil, fmt.Errorf("%w: with an empty prefix it must be a plain file name", driver.ErrInvalidName)
	}
	return newClaim(s, filepath.Join(s.dir, file)), nil
}

// Renew has nothing to extend. It finds out whether someone has removed the file.
func (s *store) Renew(_ context.Context, claims []driver.Claim) []driver.Renewal {
	results := make([]driver.Renewal, len(claims))
	for i, c := range claims {
		results[i] = driver.Renewal{Expires: time.Now().Add(s.ttl), Err: c.(*claim).verify()}
	}
	return results
}

func (*store) Close(context.Context) error { return nil }
