package distlock

import (
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/distlock/distlock/driver"
)

// An RWMutex is a [Mutex] that readers may share. A waiting writer holds back
// later readers, so a reader must not ask again while it holds. A lease cannot
// be upgraded or downgraded.
type RWMutex interface {
	Mutex

	// RLock is Lock for a reader. Its lease is renewed and lost alone, and has the token 0.
	RLock(ctx context.Context) (*Lease, error)

	// TryRLock is TryLock for a reader.
	TryRLock(ctx context.Context) (*Lease, error)
}

// RWMutex returns the read-write lock of that name. Its write side is the
// [Locker.Mutex] of the name. Readers get [errors.ErrUnsupported] unless
// [Guarantees] has Readers.
func (l *Locker) RWMutex(name string, options ...LockOption) RWMutex {
	reader := l.newMutex(name, options)
	reader.mode.Shared = true
	reader.require(l.info.Guarantees.Readers, "readers")
	return rwMutex{l.newMutex(name, options), reader}
}

type rwMutex struct {
	Mutex
	reader *mutex
}

func (m rwMutex) RLock(ctx context.Context) (*Lease, error)    { return m.reader.Lock(ctx) }
func (m rwMutex) TryRLock(ctx context.Context) (*Lease, error) { return m.reader.TryLock(ctx) }

// Semaphore returns a lock that has up to permits leases at once, each with the
// token 0. While it is in use, a caller that gives another number gets an error.
// A writer or a reader of the name excludes them all. Callers get
// [errors.ErrUnsupported] unless [Guarantees] has Permits.
func (l *Locker) Semaphore(name string, permits int, options ...LockOption) Mutex {
	m := l.newMutex(name, options)
	m.mode = driver.Mode{Shared: true, Permits: permits}
	if permits < 1 || permits > math.MaxInt32 {
		m.err = fmt.Errorf("a semaphore cannot have %d permits: give 1 to %d", permits, math.MaxInt32)
	}
	m.require(l.info.Guarantees.Permits, "semaphores")
	return m
}

func (m *mutex) require(offered bool, feature string) {
	if !offered && m.err == nil {
		m.err = unsupported(feature)
	}
}

func unsupported(feature string) error {
	return fmt.Errorf("%w: this store has no %s; docs/guarantees.md shows which have", errors.ErrUnsupported, feature)
}
