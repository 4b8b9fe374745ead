package filelock

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"time"
)

const maxSequence = 1<<57 - 1

// advance draws, under the guard, from a counter of eight big-endian bytes that
// all names in a directory share. The clock is its floor, so it still rises
// after a power cut has lost a write.
func advance(path string) (sequence int64, err error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o666)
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
		return 0, fmt.Errorf("%s is damaged: remove it, and tokens go on from the clock", path)
	}
	sequence = max(int64(last)+1, time.Now().UnixMicro())
	_, err = file.WriteAt(binary.BigEndian.AppendUint64(nil, uint64(sequence)), 0)
	return sequence, err
}
