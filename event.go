package distlock

import (
	"context"
	"fmt"
	"time"
)

// An EventKind says what happened to one attempt to take one name, or to the store.
type EventKind int

// EventWaiting comes first, and is followed by EventAcquired or EventGaveUp. Later releases may add kinds.
const (
	// EventWaiting: a caller has asked for the lock.
	EventWaiting EventKind = iota + 1
	// EventAcquired: it has the lock, after a wait of Duration.
	EventAcquired
	// EventGaveUp: it has stopped waiting after Duration, with Err.
	EventGaveUp
	// EventRenewalFailed: one renewal failed with Err, and will be tried again.
	EventRenewalFailed
	// EventLost: the lease was lost, for the reason Err. It may arrive before
	// EventAcquired or after EventReleased.
	EventLost
	// EventReleased: the first Unlock, or Close, has ended a hold of Duration. Err is set if the lease did not last.
	EventReleased
	// EventUnavailable: the store has stopped answering, with Err. Only a Locker that
	// holds, waits, watches or pings finds out. This kind and the next have no Name.
	EventUnavailable
	// EventRecovered: the store answers again, after an outage of Duration.
	EventRecovered
)

// String returns the name of the constant, such as "EventAcquired".
func (k EventKind) String() string {
	names := []string{"Waiting", "Acquired", "GaveUp", "RenewalFailed", "Lost", "Released", "Unavailable", "Recovered"}
	if k < 1 || int(k) > len(names) {
		return fmt.Sprintf("EventKind(%d)", int(k))
	}
	return "Event" + names[k-1]
}

// An Event is one step in the life of a lease, or the beginning or end of an outage.
type Event struct {
	Kind EventKind
	Name string
	// Shared marks a reader or a permit.
	Shared bool
	// Once marks the lock of a key of package once, which is unrelated to the lock of that Name.
	Once bool
	// Time is when it happened, and so where Duration ends. The hook may be called later.
	Time time.Time
	// Token is 0 until the lock is acquired.
	Token    int64
	Duration time.Duration
	Err      error
}

// WithHook calls hook at each step of every lease, with a context that has the values of the
// one given to Lock, and when an outage begins and ends. A lock over several names reports each.
// hook is called from many goroutines, and should be quick. Close waits for it, so it
// must not wait for Close. Several hooks run in turn.
func WithHook(hook func(context.Context, Event)) Option {
	return func(config *lockerConfig) {
		if hook != nil {
			config.hooks = append(config.hooks, hook)
		}
	}
}
