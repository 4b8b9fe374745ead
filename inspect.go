package distlock

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/lazy"
	"github.com/distlock/distlock/internal/tasks"
)

// A Line is the holders of one lock and its queue of waiters.
type Line struct {
	Name    string
	Holders []Claimant
	// Waiters are in order. All of a Locker's goroutines that wait for one Mutex appear as one waiter.
	Waiters []Claimant
}

// A Claimant is a holder or a waiter. What the store does not know is left zero.
type Claimant struct {
	// Owner is the label from [WithLabel] or [WithOwner].
	Owner string
	Host  string
	PID   int
	// Since is when it asked for the lock, by its own clock.
	Since time.Time
	// HeldSince is when a holder was granted the lock. Some stores know that only from its first renewal.
	HeldSince time.Time
	// Token is that of a holder's first lease. After handoffs within the Locker, the current token is up to 63 higher.
	Token int64
	// Shared marks a reader, or, if Permits is positive, one of that many permits.
	Shared  bool
	Permits int
	// Foreign marks a client of another library.
	Foreign bool
	// OtherLocks counts the locks that [Locker.Break] would end too, because they share the file.
	OtherLocks int

	name   string
	stored driver.Claimant
}

func newLine(name string, claimants []driver.Claimant) Line {
	line := Line{Name: name}
	for _, stored := range claimants {
		c := Claimant{
			Owner: stored.Owner.Label, Host: stored.Owner.Host, PID: stored.Owner.PID,
			Since: stored.Since, HeldSince: stored.HeldSince,
			Shared: stored.Shared, Permits: stored.Permits, Foreign: stored.Foreign, OtherLocks: stored.OtherLocks,
			name: name, stored: stored,
		}
		if !stored.Held {
			line.Waiters = append(line.Waiters, c)
			continue
		}
		if !stored.Shared {
			c.Token = stored.Sequence * tokensPerHold
		}
		line.Holders = append(line.Holders, c)
	}
	return line
}

// Inspect shows who holds the lock on name and who waits for it, in any process.
// Like List and Break, it returns [errors.ErrUnsupported] unless [Guarantees]
// has Inspection, and does not wait through an outage.
func (l *Locker) Inspect(ctx context.Context, name string) (Line, error) {
	line, err := l.inspect(ctx, name, inspectionTimeout)
	return line, failure.Wrap("inspect", name, err)
}

func (l *Locker) inspect(ctx context.Context, name string, timeout time.Duration) (Line, error) {
	var claimants []driver.Claimant
	err := format.CheckName(name)
	if err == nil {
		err = l.inspecting(ctx, timeout, func(ctx context.Context, inspector driver.Inspector) (err error) {
			claimants, err = inspector.Inspect(ctx, name)
			return err
		})
	}
	if err != nil {
		claimants = nil
	}
	return newLine(name, claimants), err
}

// List yields the locks in use whose names start with prefix, in no particular
// order. It reads a page at a time as the loop goes on, so it is no snapshot.
// An error is its last item.
func (l *Locker) List(ctx context.Context, prefix string) iter.Seq2[Line, error] {
	return func(yield func(Line, error) bool) {
		var inspector driver.Inspector
		keep := func(_ context.Context, found driver.Inspector) error { inspector = found; return nil }
		if err := l.inspecting(ctx, inspectionTimeout, keep); err != nil {
			yield(Line{}, failure.Wrap("list", prefix, err))
			return
		}
		// The timeout counts only the time spent in the store, not the time spent in the caller's loop.
		bounded, cancel := context.WithCancel(ctx)
		defer cancel()
		timer := time.AfterFunc(inspectionTimeout, cancel)
		defer timer.Stop()
		for line, err := range inspector.List(bounded, prefix) {
			timer.Stop()
			if err != nil {
				yield(Line{}, failure.Wrap("list", prefix, l.classify(ctx, bounded, err)))
				return
			}
			if len(line.Claimants) > 0 && !yield(newLine(line.Name, line.Claimants), nil) {
				return
			}
			timer.Reset(inspectionTimeout)
		}
	}
}

// Break takes the lock from a holder that Inspect or List reported, and the next
// waiter goes in with a greater token. If that very hold has ended meanwhile, it
// touches nothing and returns [ErrLost].
//
// The holder is told at once if the store says so, and otherwise at its next
// renewal. Until it has stopped, only tokens keep its writes out.
func (l *Locker) Break(ctx context.Context, holder Claimant) error {
	if !holder.stored.Held {
		return errors.New("distlock: break: give one of the Holders that Inspect or List returned")
	}
	err := l.inspecting(ctx, inspectionTimeout, func(ctx context.Context, inspector driver.Inspector) error {
		return inspector.Break(ctx, holder.name, holder.stored)
	})
	if errors.Is(err, ErrLost) {
		err = fmt.Errorf("%w: that hold has ended already, so nothing was broken; inspect the lock again", ErrLost)
	}
	return failure.Wrap("break", holder.name, err)
}

const inspectionTimeout = 10 * time.Second

func (l *Locker) inspecting(ctx context.Context, timeout time.Duration, call func(context.Context, driver.Inspector) error) error {
	return l.request(ctx, timeout, func(ctx context.Context, store *lazy.Store) error {
		if !store.Guarantees.Inspection {
			return failure.Unsupported("inspection")
		}
		return call(ctx, store.Inspector)
	})
}

// request makes one call to the store, outside any claim, and does not wait through an outage.
func (l *Locker) request(ctx context.Context, timeout time.Duration, call func(context.Context, *lazy.Store) error) error {
	if l.serving.Err() != nil {
		return ErrClosed
	} else if ctx.Err() != nil {
		return failure.Join(failure.OfContext(ctx), l.conn.Failure())
	}
	bounded, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	store, err := l.conn.Get(bounded)
	if err == nil {
		err = call(bounded, store)
	}
	return l.classify(ctx, bounded, err)
}

// classify says whether the caller, Close or a silent store cut short a call that was made with bounded.
func (l *Locker) classify(ctx, bounded context.Context, err error) error {
	switch {
	case err == nil:
		return nil
	case l.life.Err() != nil:
		return ErrClosed
	case tasks.Ended(ctx):
		return failure.Join(failure.OfContext(ctx), err)
	case tasks.Ended(bounded) || failure.IsContextError(err):
		return failure.AsOutage(err)
	}
	return err
}
