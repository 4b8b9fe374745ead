package format

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"time"
)

// The limits on a result. A pile of large ones could fill etcd or ZooKeeper.
const (
	LargeResult = 256 << 10
	SmallResult = 4 << 10
)

// ErrTooLarge is once.ErrTooLarge.
var ErrTooLarge = errors.New("result too large to keep")

const (
	whole    = '='
	tooLarge = '!'
)

// EncodeResult returns what a driver keeps for value.
func EncodeResult(value []byte, limit int) []byte {
	if len(value) > limit {
		return fmt.Appendf(nil, "%c%d", tooLarge, len(value))
	}
	return append([]byte{whole}, value...)
}

// DecodeResult undoes EncodeResult.
func DecodeResult(stored []byte, limit int) ([]byte, error) {
	switch {
	case len(stored) > 0 && stored[0] == whole:
		return stored[1:], nil
	case len(stored) > 0 && stored[0] == tooLarge:
		return nil, fmt.Errorf("%w: the function ran and returned %.20s bytes, and this store keeps %d; "+
			"return a reference to the data instead", ErrTooLarge, stored[1:], limit)
	}
	return nil, ErrDamaged
}

// ErrDamaged means that something else has written where a result belongs.
var ErrDamaged = errors.New("what is stored under this key is not a result: " +
	"remove it from the store, and the function runs again")

// Digest is the hash that stands for a key in stores whose own keys must be short.
func Digest(key string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(key))) }

// A Sealed value has its token and its time stored together with it, for stores that have no fields.
type Sealed struct {
	Token int64
	// Milliseconds is how long it is kept or until when, as the backend says.
	Milliseconds int64
	Value        []byte
}

// Bytes is the two numbers, big-endian, and then the value.
func (s Sealed) Bytes() []byte {
	return append(binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, uint64(s.Token)), uint64(s.Milliseconds)), s.Value...)
}

// Unseal undoes [Sealed.Bytes].
func Unseal(stored []byte) (Sealed, error) {
	if len(stored) <= 16 {
		return Sealed{}, ErrDamaged
	}
	return Sealed{int64(binary.BigEndian.Uint64(stored)), int64(binary.BigEndian.Uint64(stored[8:])), stored[16:]}, nil
}

// Milliseconds rounds up.
func Milliseconds(keep time.Duration) int64 { return (keep + time.Millisecond - 1).Milliseconds() }

// StoreIDKey is the key of the result by which a move tells a store from every other. It is a stored format.
const StoreIDKey = "distlock.store-id"
