package filelock

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"

	"github.com/distlock/distlock/driver"
)

const (
	counterFile = ".distlock-sequence"
	maxSequence = 1<<57 - 1
)

// A counter is eight big-endian bytes that all names in a directory share. The
// clock is its floor, so it still rises after a power cut has lost a write.
type counter struct {
	path string
	turn chan struct{} // spares the goroutines of one Locker from polling
}

func newCounter(dir string) *counter {
	return &counter{path: filepath.Join(dir, counterFile), turn: make(chan struct{}, 1)}
}

func (c *counter) next(ctx context.Context) (int64, error) {
	select {
	case c.turn <- struct{}{}:
		defer func() { <-c.turn }()
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	// The guard is a file of its own, since on Windows a lock bars even its owner's other handles.
	guard := flock.New(c.path+".lock", flock.SetPermissions(0o666))
	if _, err := guard.TryLockContext(ctx, 200*time.Microsecond); ctx.Err() != nil && err != nil {
		return 0, fmt.Errorf("%w: a stopped process may be holding %s: %w", driver.ErrUnavailable, guard.Path(), err)
	} else if err != nil {
		return 0, unusable(err)
	}
	sequence, err := c.advance()
	return sequence, errors.Join(err, guard.Unlock())
}

func (c *counter) advance() (sequence int64, err error) {
	file, err := os.OpenFile(c.path, os.O_RDWR|os.O_CREATE, 0o666)
	if err != nil {
		return 0, unusable(err)
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	stored := make([]byte, 9)
	size, err := file.ReadAt(stored, 0)
	if err != nil && !errors.Is(err, io.EOF) {
		return 0, unusable(err)
	}
	last := binary.BigEndian.Uint64(stored)
	if size != 0 && size != 8 || last >= maxSequence {
		return 0, fmt.Errorf("%s is damaged: remove it, and tokens go on from the clock", c.path)
	}
	sequence = max(int64(last)+1, time.Now().UnixMicro())
	_, err = file.WriteAt(binary.BigEndian.AppendUint64(nil, uint64(sequence)), 0)
	return sequence, err
}
