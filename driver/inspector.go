package driver

import (
	"context"
	"iter"
	"time"
)

// An Inspector shows operators the claims of every Locker that has this one's
// prefix, except those marked Once.
type Inspector interface {
	// Inspect returns the holders of name, and then its waiters in order.
	Inspect(ctx context.Context, name string) ([]Claimant, error)

	// List yields once each name that starts with prefix and has claims. It asks
	// the store for a bounded page at a time, and ends after an error. The core
	// skips a Line with no claimants, and takes it as a sign of progress.
	List(ctx context.Context, prefix string) iter.Seq2[Line, error]

	// Break removes a hold that Inspect or List reported, as an expiry would, and
	// has the next waiter woken. It returns ErrLost, and touches nothing, if that
	// very hold is gone.
	Break(ctx context.Context, name string, holder Claimant) error
}

// A Line is the holders and waiters of one name.
type Line struct {
	Name      string
	Claimants []Claimant
}

// A Claimant is one holder or waiter.
type Claimant struct {
	// ID tells this claim from every other on the name, earlier and later ones too.
	ID   string
	Held bool
	Mode
	// Foreign marks another library's claim, of which little else is known.
	Foreign bool
	Owner   Owner
	// Since is when the claim was made.
	Since time.Time
	// HeldSince is when a holder was granted the lock. It is zero for a waiter, and if the store does not know yet.
	HeldSince time.Time
	// Sequence is as in [Status], or 0 if it is not known.
	Sequence int64
	// OtherLocks counts the locks that Break would end too.
	OtherLocks int
}
