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

	"github.com/distlock/distlock/driver"
)

const maxSequence = 1<<57 - 1

// A counter is the path of the sequence that all names in a directory share, which is eight
// big-endian bytes. A sequence is never below the clock, so it still rises after a power cut
// has lost a write.
type counter string

// next increments the counter. The caller must hold the directory mutex.
func (c counter) next() (int64, error) {
	return c.update(func(last int64) int64 { return max(last+1, time.Now().UnixMicro()) })
}

func (c counter) update(change func(last int64) int64) (sequence int64, err error) {
	file, err := os.OpenFile(string(c), os.O_RDWR|os.O_CREATE, 0o666)
	if err != nil {
		return 0, dirError(err)
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	stored := make([]byte, 9)
	size, err := file.ReadAt(stored, 0)
	if err != nil && !errors.Is(err, io.EOF) {
		return 0, dirError(err)
	}
	last := binary.BigEndian.Uint64(stored)
	if size != 0 && size != 8 || last >= maxSequence {
		return 0, fmt.Errorf("%s is damaged: remove it, and tokens will continue from the clock", c)
	}
	sequence = change(int64(last))
	if sequence == int64(last) {
		return sequence, nil
	}
	_, err = file.WriteAt(binary.BigEndian.AppendUint64(nil, uint64(sequence)), 0)
	return sequence, err
}

// flushIfAhead makes a sequence durable, unless the clock would pass it during a restart.
func (c counter) flushIfAhead(sequence int64) error {
	if sequence <= time.Now().Add(time.Second).UnixMicro() {
		return nil
	}
	file, err := os.OpenFile(string(c), os.O_RDWR, 0)
	if err != nil {
		return dirError(err)
	}
	if err := errors.Join(file.Sync(), file.Close()); err != nil {
		return err
	}
	return flushDir(filepath.Dir(string(c)))
}

func (s *store) Raise(ctx context.Context, above int64) (highest int64, err error) {
	err = s.mutex.do(ctx, func() (err error) {
		highest, err = s.counter.update(func(last int64) int64 { return max(last, above) })
		return err
	})
	if err == nil {
		err = s.counter.flushIfAhead(above)
	}
	return max(highest, time.Now().UnixMicro()), err // the clock covers a counter that was lost
}

func (s *store) RaiseName(ctx context.Context, _ driver.Claim, above int64) error {
	_, err := s.Raise(ctx, above)
	return err
}
