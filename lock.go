package distlock

import (
	"context"
	"errors"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/failure"
)

// A Mutex is one named lock. It is safe for use by many goroutines, which
// exclude each other just as processes do.
type Mutex interface {
	// Lock waits its turn, also through an outage of the store. ctx bounds only
	// the wait: the lease keeps its values, not its cancellation. If ctx ends
	// first, the error matches ctx.Err(), and ErrUnavailable too if the store was
	// not answering or in a grace period. After an error nothing is held and nothing stays queued.
	Lock(ctx context.Context) (*Lease, error)

	// TryLock makes one bounded attempt. It returns ErrLocked if it would have to
	// wait, and ErrUnavailable if the store did not answer or is in a grace period.
	TryLock(ctx context.Context) (*Lease, error)
}

// Errors are wrapped with the operation and the name; test for them with [errors.Is].
var (
	// ErrLocked means that another caller has the lock or is ahead in the queue.
	ErrLocked = failure.ErrLocked
	// ErrLost means that a lease ended before Unlock: it could not be renewed,
	// the store dropped it, or it reached its maximum hold.
	ErrLost = driver.ErrLost
	// ErrUnlocked is the cause of a lease's context after Unlock.
	ErrUnlocked = errors.New("unlocked")
	// ErrClosed means that the Locker was closed, or is shutting down.
	ErrClosed = errors.New("locker closed")
	// ErrUnavailable means that the store did not answer, or could not serve.
	ErrUnavailable = driver.ErrUnavailable
	// ErrCapacity means that the Locker is at its limit of locks or connections,
	// and the caller cannot wait, or could deadlock by waiting.
	ErrCapacity = driver.ErrCapacity
	// ErrInvalidName means that a name is empty or too long, or, with an empty
	// prefix, that the store cannot hold it.
	ErrInvalidName = driver.ErrInvalidName
)

// Guarantees says which parts of the contract a backend keeps.
type Guarantees = driver.Guarantees
