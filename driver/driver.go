// Package driver is the seam between distlock and a store. Programs that take
// locks do not need it; those who write a backend do.
//
// A driver translates three operations on a claim into requests: try, renew and
// release. The core decides when each is called, retries them, and queues the
// Locker's own goroutines. Every method that takes a context must return when that
// context ends, whatever the network does.
package driver

import (
	"context"
	"errors"
	"time"
)

// The errors that the core acts on. Package distlock exports the same values.
// Any other error from [Claim.Try] fails the caller at once.
var (
	// ErrUnavailable marks a failure that may pass. The request may or may not have taken effect.
	ErrUnavailable = errors.New("store unavailable")
	// ErrLost means that the store answered, and the hold is not there.
	ErrLost = errors.New("lock lost")
	// ErrCapacity means that the driver has no room for the claim. After it has
	// returned this to a claim that waits, the driver calls Wake when there is room.
	ErrCapacity = errors.New("no capacity for another lock")
	// ErrInvalidName means that the store cannot hold the name.
	ErrInvalidName = errors.New("invalid lock name")
)

// A Driver serves one Locker. Its methods are called from many goroutines.
type Driver interface {
	// Info describes the store. The core asks once, and refuses to open a driver
	// whose Info lacks something that its Guarantees promise.
	Info() Info

	// NewClaim prepares a claim without any I/O, so that an attempt whose
	// outcome is unknown can always be withdrawn.
	NewClaim(Request) (Claim, error)

	// Renew extends the holds of claims that it made, and returns one result
	// for each, in order. It never creates a hold. When ctx ends it returns the
	// results that it has, so that one dead shard does not cost the other
	// shards' locks. It may overlap a Release, or a slow Renew, of the same claim.
	Renew(ctx context.Context, claims []Claim) []Renewal

	// Close frees what the driver opened, fails the calls in flight and any
	// later ones, and waits for the driver's goroutines.
	Close(ctx context.Context) error
}

// A Claim is one request for the lock on one name. The core never overlaps a claim's calls to
// Try and Release, and never calls Try after Release. Two claims of one driver
// on one name must treat each other like any others.
type Claim interface {
	// Try takes the lock if it is this claim's turn. Otherwise, if wait is set,
	// it takes or keeps a place in the queue. It does not block for the holder.
	// It is repeatable: it recognises what an earlier call did, answered or not,
	// and queues afresh if the place has expired.
	Try(ctx context.Context, wait bool) (Status, error)

	// Release removes the claim's hold or place, and never anyone else's. It is
	// legal in every state. It returns ErrLost if Try reported a hold and that
	// hold is gone. Nil and ErrLost both promise that no request still on its
	// way can bring the claim back. After any other error the core calls again:
	// soon after ErrUnavailable, and with a long backoff after a refusal.
	Release(ctx context.Context) error
}

// A Request describes a claim.
type Request struct {
	// Name is 1 to 1,024 bytes, not always text.
	Name string
	// ID is 32 random lower-case hex digits, never used twice.
	ID string
	// Once marks the lock that guards the result kept under the key Name. It is
	// unrelated to every other lock, also with an empty prefix. It is never set
	// for a driver without [Results].
	Once bool
	// Mode is exclusive unless [Guarantees] offers more.
	Mode
	// Probe marks a lock of the core's own, as for Ping, which may be granted during a grace period.
	Probe bool
	// Label, unless it is empty, replaces the label of [Config.Owner] for this claim.
	Label string
	// Listener hears what the store says between calls.
	Listener Listener
}

// A Mode says with whom a claim may hold. The zero value is exclusive.
type Mode struct {
	// Shared marks a reader or, with Permits, a permit. A reader holds if only readers are ahead of it in the queue.
	Shared bool
	// Permits, if positive, makes the claim hold when only permits are ahead of it, all of
	// them hold, and they are fewer than this. Their own numbers may differ from it.
	Permits int
}

// A Listener hears from the store. Its methods return at once and may be called
// from any goroutine, at any time, also during the call that they concern.
type Listener interface {
	// Wake asks for an early Try if the claim waits, or an early Renew if it
	// holds. A needless call costs one request.
	Wake()
	// Lost reports that a hold which Try granted is gone, wholly or in part. The core ends
	// the lease at once and stops renewing. It calls Release when the holder has unlocked,
	// or after a tenth of the TTL, so what is left of the hold keeps others out until then.
	Lost()
}

// Status is the answer to a Try.
type Status struct {
	// Held reports that the claim has the lock.
	Held bool
	// Sequence, for an exclusive hold, is below 2^57 and greater than that of
	// every earlier one on the name. It is 0 if the store has no fencing.
	Sequence int64
	// Expires, for a hold, is the earliest moment at which the store may let it
	// go: the time at which a confirming request was sent, plus the TTL.
	Expires time.Time
	// Recheck, if positive, asks for the next Try or Renew no later than this.
	// Both come every third of the TTL anyway. Recheck is honoured even when Try
	// returns ErrCapacity.
	Recheck time.Duration
	// Evidence, for a hold in a store with [Markers], was read together with the grant or after it.
	// If it is left out, the core reads it with a further request.
	Evidence Evidence
}

// A Renewal is the result of renewing one claim.
type Renewal struct {
	// Expires is as in [Status].
	Expires time.Time
	// Err is ErrLost if the hold is gone, which acts as [Listener.Lost] does. Any other error means "don't know".
	Err error
}

// Info describes a store as one Locker found it.
type Info struct {
	// TTL is how long a confirmed hold can be relied on, which may be less than
	// was asked for. Zero means that holds do not expire and need no renewal.
	TTL        time.Duration
	Guarantees Guarantees
	// Results must be set if Guarantees.ResultBytes is positive.
	Results Results
	// Inspector is nil if locks cannot be inspected. The core sets Guarantees.Inspection by it.
	Inspector Inspector
	// Tokens is nil if the store's tokens cannot be raised. It then cannot take part in a move.
	Tokens Tokens
	// Markers is nil if the store cannot forget a hold, or cannot show that it has. It then has no grace period.
	Markers Markers
	// MaxSequence, unless it is 0, is the number at which the store can count no further.
	MaxSequence int64
	// MaxInFlight, unless it is 0, replaces the core's bound of 256 on the calls of Try that run at once. A driver
	// of independent servers lifts it, since one hung server could use it up, and bounds the calls to each itself.
	MaxInFlight int
}

// Guarantees says which parts of the contract a backend keeps. Every backend
// keeps those that are not listed.
type Guarantees struct {
	// AcrossProcesses: a lock excludes other processes, and a killed holder's lock comes free.
	AcrossProcesses bool
	// AcrossMachines: the store is reached over a network.
	AcrossMachines bool
	// Expiry: a holder that is frozen or cut off loses the lock after the TTL.
	Expiry bool
	// Fencing: tokens rise. Without it, every token is 0.
	Fencing bool
	// Fair: Lockers are served in the order in which they queued.
	Fair bool
	// Quiet: the store wakes waiters, so they do not poll.
	Quiet bool
	// SurvivesReconnect: a hold outlives the connection on which it was taken.
	SurvivesReconnect bool

	// The rest are features. A call that needs a missing one returns errors.ErrUnsupported.

	// Readers: the read side of an RWMutex works.
	Readers bool
	// Permits: a Semaphore works.
	Permits bool
	// Inspection: locks can be inspected, listed and broken.
	Inspection bool
	// ResultBytes is the largest result that package once can keep, or 0 if it can keep none.
	ResultBytes int
}
