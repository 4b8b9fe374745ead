package filelock

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/result"
)

const (
	draftSuffix = ".draft"
	// draftLife is the age at which a draft is taken for a killed process's.
	draftLife = time.Hour
	// headBytes has a result's token and time, and the one byte that every value has.
	headBytes  = 17
	wholeBytes = headBytes + result.Large
)

// results keeps each result in a file of its own, sealed with the time until
// which it counts. It is flushed as a draft and then renamed, so it is whole or absent.
type results struct {
	dir   string
	guard guard
}

func (r results) path(key string) string { return filepath.Join(r.dir, result.Digest(key)) }

// readResult gives a missing result as one that expired long ago.
func readResult(path string, limit int64) (result.Sealed, error) {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return result.Sealed{}, nil
	} else if err != nil {
		return result.Sealed{}, err
	}
	defer func() { _ = file.Close() }()
	stored, err := io.ReadAll(io.LimitReader(file, limit))
	if err != nil {
		return result.Sealed{}, err
	}
	sealed, err := result.Unseal(stored)
	if err != nil {
		err = fmt.Errorf("%s: %w", path, err)
	}
	return sealed, err
}

func timeLeft(sealed result.Sealed) time.Duration {
	return time.Until(time.UnixMilli(sealed.Milliseconds))
}

func (r results) Load(_ context.Context, key string) ([]byte, error) {
	sealed, err := readResult(r.path(key), wholeBytes)
	if err != nil || timeLeft(sealed) <= 0 {
		return nil, err
	}
	return sealed.Value, nil
}

func (r results) Save(ctx context.Context, kept driver.Result) error {
	if err := os.MkdirAll(r.dir, 0o777); err != nil {
		return unusable(err)
	}
	draft, path := filepath.Join(r.dir, rand.Text()+draftSuffix), r.path(kept.Key)
	defer func() { _ = os.Remove(draft) }()
	until := time.Now().UnixMilli() + 1 + result.Milliseconds(kept.Keep)
	if err := writeDurably(draft, result.Sealed{Token: kept.Token, Milliseconds: until, Value: kept.Value}.Bytes()); err != nil {
		return err
	}
	err := r.guard.do(ctx, func() error {
		if old, err := readResult(path, headBytes); err != nil || old.Token > kept.Token && timeLeft(old) > 0 {
			return err
		}
		return os.Rename(draft, path)
	})
	if err != nil {
		return err
	}
	return errors.Join(flushDir(r.dir), flushDir(filepath.Dir(r.dir)))
}

func writeDurably(path string, content []byte) error {
	file, err := os.Create(path)
	if err != nil {
		return unusable(err)
	}
	_, err = file.Write(content)
	return errors.Join(err, file.Sync(), file.Close())
}

func flushDir(path string) error {
	if onWindows {
		return nil
	}
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

func (r results) Sweep(ctx context.Context) (next time.Duration, failure error) {
	for path, err := range walk(ctx, r.dir) {
		var left time.Duration
		if err == nil {
			left, err = r.removeIfExpired(ctx, path)
		}
		switch {
		case errors.Is(err, fs.ErrNotExist), errors.Is(err, result.ErrDamaged): // Load reports damage
		case err != nil:
			failure = err // one bad file must not keep the rest
		case left > 0 && (next == 0 || left < next):
			next = left
		}
	}
	return next, failure
}

func (r results) removeIfExpired(ctx context.Context, path string) (left time.Duration, _ error) {
	if strings.HasSuffix(path, draftSuffix) {
		draft, err := os.Stat(path)
		if err != nil {
			return 0, err
		} else if left = draftLife - time.Since(draft.ModTime()); left > 0 {
			return left, nil
		}
		return 0, os.Remove(path)
	}
	sealed, err := readResult(path, headBytes)
	if left = timeLeft(sealed); err != nil || left > 0 {
		return left, err
	}
	err = r.guard.do(ctx, func() error {
		sealed, err := readResult(path, headBytes) // a Save may have replaced it
		if left = timeLeft(sealed); err != nil || left > 0 {
			return err
		}
		return os.Remove(path)
	})
	return left, err
}
