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
	"github.com/distlock/distlock/internal/format"
)

const (
	draftSuffix = ".draft"
	// A draft older than maxDraftAge is assumed to have been left by a killed process.
	maxDraftAge = time.Hour
	// headerBytes covers a result's token, its expiry, and the first byte, which every value has.
	headerBytes        = 17
	maxResultFileBytes = headerBytes + format.LargeResult
)

// results keeps each result in its own file, together with its token and expiry. The file is
// written and flushed as a draft and then renamed, so a reader never sees a partial result.
type results struct {
	dir   string
	mutex dirMutex
}

func (s *store) results() results { return results{filepath.Join(s.dir, resultsDir), s.mutex} }

func (r results) path(key string) string { return filepath.Join(r.dir, format.Digest(key)) }

// readResult reads up to limit bytes of a result. It reports a missing result as an expired one.
func readResult(path string, limit int64) (format.Sealed, error) {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return format.Sealed{}, nil
	} else if err != nil {
		return format.Sealed{}, dirError(err)
	}
	defer func() { _ = file.Close() }()
	stored, err := io.ReadAll(io.LimitReader(file, limit))
	if err != nil {
		return format.Sealed{}, err
	}
	sealed, err := format.Unseal(stored)
	if err != nil {
		err = fmt.Errorf("%s: %w", path, err)
	}
	return sealed, err
}

func timeLeft(sealed format.Sealed) time.Duration {
	return time.Until(time.UnixMilli(sealed.Milliseconds))
}

// retryable has the core try again if descriptors have run out. Otherwise a function that has run would lose its result.
func retryable(err error) error {
	if outOfDescriptors(err) {
		return fmt.Errorf("%w: %w", driver.ErrUnavailable, err)
	}
	return err
}

func (r results) Load(_ context.Context, key string) (driver.Result, error) {
	sealed, err := readResult(r.path(key), maxResultFileBytes)
	if err != nil || timeLeft(sealed) <= 0 {
		return driver.Result{}, retryable(err)
	}
	return driver.Result{Value: sealed.Value, Token: sealed.Token}, nil
}

func (r results) Save(ctx context.Context, kept driver.Result) error {
	return retryable(r.save(ctx, kept))
}

func (r results) save(ctx context.Context, kept driver.Result) error {
	if err := os.MkdirAll(r.dir, 0o777); err != nil {
		return dirError(err)
	}
	draft, path := filepath.Join(r.dir, rand.Text()+draftSuffix), r.path(kept.Key)
	defer func() { _ = os.Remove(draft) }()
	until := time.Now().UnixMilli() + 1 + format.Milliseconds(kept.Keep)
	if err := writeDurably(draft, format.Sealed{Token: kept.Token, Milliseconds: until, Value: kept.Value}.Bytes()); err != nil {
		return err
	}
	err := r.mutex.do(ctx, func() error {
		if old, err := readResult(path, headerBytes); err != nil || old.Token > kept.Token && timeLeft(old) > 0 {
			return err
		}
		return os.Rename(draft, path)
	})
	if err != nil {
		return err
	}
	return errors.Join(flushDir(r.dir), flushDir(filepath.Dir(r.dir)))
}

func (r results) Delete(ctx context.Context, key string, token int64) error {
	return retryable(r.mutex.do(ctx, func() error {
		if old, err := readResult(r.path(key), headerBytes); err != nil || old.Value == nil || old.Token > token {
			return err
		}
		return errors.Join(os.Remove(r.path(key)), flushDir(r.dir))
	}))
}

func writeDurably(path string, content []byte) error {
	file, err := os.Create(path)
	if err != nil {
		return dirError(err)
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
		return dirError(err)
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
		case errors.Is(err, fs.ErrNotExist), errors.Is(err, format.ErrDamaged): // Load reports damage
		case err != nil:
			failure = err // one bad file must not stop the sweep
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
		} else if left = maxDraftAge - time.Since(draft.ModTime()); left > 0 {
			return left, nil
		}
		return 0, os.Remove(path)
	}
	sealed, err := readResult(path, headerBytes)
	left = timeLeft(sealed)
	if err != nil || left > 0 {
		return left, err
	}
	err = r.mutex.do(ctx, func() error {
		sealed, err := readResult(path, headerBytes) // a Save may have replaced it
		left = timeLeft(sealed)
		if err != nil || left > 0 {
			return err
		}
		return os.Remove(path)
	})
	return left, err
}
