package distlock

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/grace"
	"github.com/distlock/distlock/internal/lazy"
	"github.com/distlock/distlock/internal/memo"
)

// A Locker takes locks in one store. It is safe for use by many goroutines, and
// a program needs only one.
type Locker struct {
	conn    *lazy.Conn
	assumed Guarantees // until conn has connected
	sides   []*Locker  // the old and the new store, if this is a move
	config  lockerConfig
	epoch   time.Time // times that are kept in atomics are counted from here

	// accepting ends when Shutdown or Close begins, serving when Close stops renewals, and life just
	// before it closes the driver.
	life, serving, accepting          context.Context
	endLife, endServing, endAccepting context.CancelFunc
	goroutines                        sync.WaitGroup
	closeOnce                         func() error
	results                           *memo.Store
	gate                              gate

	// mu guards the fields below and those of every queue, waiter, claim and lease.
	// A function whose name ends in Locked needs mu, and never unlocks it. mu is never
	// held during a call to a driver, a logger, a hook or a user's context.
	mu          sync.Mutex
	closing     bool
	closeSignal chan struct{} // nil unless Close or Shutdown waits
	queues      map[queueKey]*queue
	claims      map[*claim]struct{} // every claim that may have something in the store
	running     int                 // leases of Do functions that have not returned
	scheduler   scheduler
	outage      outage
	watches     map[string]*watch
}

func newLocker(conn *lazy.Conn, assumed Guarantees, config lockerConfig) *Locker {
	l := &Locker{
		conn:    conn,
		assumed: assumed,
		config:  config,
		epoch:   time.Now(),
		queues:  map[queueKey]*queue{},
		claims:  map[*claim]struct{}{},
		watches: map[string]*watch{},
	}
	l.life, l.endLife = context.WithCancel(context.Background())
	l.serving, l.endServing = context.WithCancel(l.life)
	l.accepting, l.endAccepting = context.WithCancel(l.serving)
	l.closeOnce = sync.OnceValue(l.close)
	l.scheduler.locker = l
	l.outage.locker = l
	l.results = &memo.Store{Conn: conn, Config: config.Config, Serving: l.serving, Life: l.life}
	return l
}

// Guarantees says which parts of the contract this Locker's store keeps. Until a
// lazy Locker has connected, it says what the backend keeps on any server.
func (l *Locker) Guarantees() Guarantees {
	if store := l.conn.Current(); store != nil {
		return store.Guarantees
	}
	return l.assumed
}

// Driver returns the Locker's driver, for the use of the backend that made it.
// It is nil until a lazy Locker has connected.
func (l *Locker) Driver() driver.Driver {
	if store := l.conn.Current(); store != nil {
		return grace.Unwrap(store.Driver)
	}
	return nil
}

// ttl is the driver's TTL, or 0 if holds do not expire or the Locker has not connected yet.
func (l *Locker) ttl() time.Duration {
	if store := l.conn.Current(); store != nil {
		return store.TTL
	}
	return 0
}

// margin is a tenth of the TTL. It allows for clocks that run at different rates
// and for late timers, and it is the time that a holder has to stop.
func (l *Locker) margin() time.Duration { return cmp.Or(l.ttl(), l.config.TTL) / 10 }

// Mutex returns the lock of that name. It does no I/O, and every Mutex of one
// name is the same lock. An invalid name is reported by Lock and TryLock.
func (l *Locker) Mutex(name string, options ...LockOption) Mutex {
	return newMutex(l, name, options)
}

// RWMutex returns the read-write lock of that name. Its write side is the
// [Locker.Mutex] of the name. Readers get [errors.ErrUnsupported] unless
// [Guarantees] has Readers.
func (l *Locker) RWMutex(name string, options ...LockOption) RWMutex {
	reader := newMutex(l, name, options)
	reader.mode.Shared = true
	return rwMutex{newMutex(l, name, options), reader}
}

// Semaphore returns a lock that has up to permits leases at once, each with the token 0.
// Callers may give different numbers, as in a deploy that changes the limit. Each gets
// a permit when fewer than its own number are held, in the order of the queue.
// A writer or a reader of the name excludes them all. Callers get
// [errors.ErrUnsupported] unless [Guarantees] has Permits.
func (l *Locker) Semaphore(name string, permits int, options ...LockOption) Mutex {
	m := newMutex(l, name, options)
	m.mode = driver.Mode{Shared: true, Permits: permits}
	if permits < 1 || permits > math.MaxInt32 {
		m.err = fmt.Errorf("a semaphore cannot have %d permits: give 1 to %d", permits, math.MaxInt32)
	}
	return m
}

// MultiMutex returns one lock over several names, which may come in any order
// and repeat. It takes them in sorted order, and keeps the names that it has
// while it waits for the next. After an error it holds none.
//
// Losing one name ends the lease. Its token is 0, and [TokenFrom] gives each name's.
func (l *Locker) MultiMutex(names []string, options ...LockOption) Mutex {
	names = slices.Compact(slices.Sorted(slices.Values(names)))
	if len(names) == 0 {
		return &mutex{locker: l, lockConfig: lockConfig{err: fmt.Errorf("%w: MultiMutex needs at least one", ErrInvalidName)}}
	}
	for _, name := range names {
		if format.CheckName(name) != nil {
			return newMutex(l, name, options) // its Lock reports the name
		}
	}
	return &multiMutex{whole: newMutex(l, names[0], options), names: names}
}

// Do waits for the lock, runs fn, and releases the lock after fn has returned
// or panicked. fn's context ends when ctx does, when the lock is lost and when
// the Locker is closed.
//
// Do returns fn's error, which also matches [ErrLost] if the lock did not last
// until fn returned. A release that is slow or fails goes on in the background
// and is not an error.
func (l *Locker) Do(ctx context.Context, name string, fn func(context.Context) error, options ...LockOption) error {
	return newMutex(l, name, options).do(ctx, fn, false)
}

// TryDo is [Locker.Do], but returns [ErrLocked] without running fn if it would have to wait.
func (l *Locker) TryDo(ctx context.Context, name string, fn func(context.Context) error, options ...LockOption) error {
	return newMutex(l, name, options).do(ctx, fn, true)
}

// signal wakes whoever waits on a channel of capacity 1, now or later.
func signal(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

func stopTimer(timer *time.Timer) {
	if timer != nil {
		timer.Stop()
	}
}
