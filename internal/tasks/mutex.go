package tasks

import "context"

// A Mutex is one that a caller can stop waiting for. Make it with [NewMutex].
type Mutex chan struct{}

// NewMutex returns an unlocked Mutex.
func NewMutex() Mutex { return make(Mutex, 1) }

// Lock returns nil with the lock, or ctx's error without it.
func (m Mutex) Lock(ctx context.Context) error {
	select {
	case m <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// TryLock takes the lock if it is free.
func (m Mutex) TryLock() bool {
	select {
	case m <- struct{}{}:
		return true
	default:
		return false
	}
}

// Unlock may be called by another goroutine than the one that locked.
func (m Mutex) Unlock() { <-m }
