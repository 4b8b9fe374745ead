package distlock

import (
	"context"
	"slices"
	"strings"
)

// A leaseContext carries its lease as a value, and checks the clock in Err.
type leaseContext struct {
	context.Context
	lease *Lease
}

type leaseKey struct{}

func newLeaseContext(parent context.Context, lease *Lease) (leaseContext, context.CancelCauseFunc) {
	ctx, cancel := context.WithCancelCause(parent)
	return leaseContext{ctx, lease}, cancel
}

func (c *leaseContext) Value(key any) any {
	if key == (leaseKey{}) {
		return c.lease
	}
	return c.Context.Value(key)
}

func (c *leaseContext) Err() error {
	for lease := c.lease; lease != nil && c.Context.Err() == nil; lease = lease.outer {
		lease.checkTime()
		if !lease.inDo {
			break // only the context of Do ends together with the outer lease
		}
	}
	return c.Context.Err()
}

func leaseIn(ctx context.Context) *Lease {
	lease, _ := ctx.Value(leaseKey{}).(*Lease)
	return lease
}

// LeaseFrom returns the lease on name from which ctx derives, however many other leases lie between.
// For one of the names of a MultiMutex, that is the lease of them all.
//
// The context that Do and Lead give their function also ends with the caller's, and for Lead at Shutdown. The
// lease's own context does not, so a function that is finishing its work can tell whether it still has the lock.
func LeaseFrom(ctx context.Context, name string) (*Lease, bool) {
	lease := leaseIn(ctx)
	for lease != nil && (lease.mutex.once || lease.partFor(name) == nil) {
		lease = lease.outer
	}
	return lease, lease != nil
}

// TokenFrom returns the token of the lease on name from which ctx derives,
// however many other leases lie between.
func TokenFrom(ctx context.Context, name string) (int64, bool) {
	lease, found := LeaseFrom(ctx, name)
	if !found {
		return 0, false
	}
	return lease.partFor(name).token, true
}

// partFor returns the lease itself or the part of it that holds name, or else nil.
func (lease *Lease) partFor(name string) *Lease {
	if i, found := slices.BinarySearchFunc(lease.parts, name, compareName); found {
		return lease.parts[i]
	} else if lease.mutex.name == name {
		return lease
	}
	return nil
}

func compareName(lease *Lease, name string) int { return strings.Compare(lease.mutex.name, name) }
