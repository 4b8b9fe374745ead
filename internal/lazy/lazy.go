// Package lazy connects to a store when it is first needed.
package lazy

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/tasks"
)

// ConnectTimeout is how long one attempt to connect may take. It needs many round trips, so it does not depend on the TTL.
const ConnectTimeout = 10 * time.Second

// The attempts to connect begin at least this far apart, however many callers want one.
const attemptInterval = 100 * time.Millisecond

var errConnecting = fmt.Errorf("%w: not connected yet", driver.ErrUnavailable)

// A Store is a driver that has connected, together with its Info.
type Store struct {
	Driver driver.Driver
	driver.Info
}

// A Conn makes one attempt to connect at a time, until one succeeds.
type Conn struct {
	connect func(context.Context) (*Store, error)
	store   atomic.Pointer[Store]
	life    context.Context
	end     context.CancelFunc

	mu      sync.Mutex // guards the fields below
	latest  *attempt
	failure error // of the attempt before latest
}

type attempt struct {
	begins time.Time
	done   chan struct{}
	err    error
}

// New returns a Conn that calls connect when it is needed. connect must bound its own time.
func New(connect func(context.Context) (*Store, error)) *Conn {
	c := &Conn{connect: connect}
	c.life, c.end = context.WithCancel(context.Background())
	return c
}

// Connected returns a Conn that has its store already.
func Connected(store *Store) *Conn {
	c := New(nil)
	c.store.Store(store)
	return c
}

// Current returns nil until an attempt has succeeded, and the same Store ever after.
func (c *Conn) Current() *Store { return c.store.Load() }

// Get returns the store, and connects if need be. The attempt goes on after ctx
// has ended, because connecting may take longer than any one request.
func (c *Conn) Get(ctx context.Context) (*Store, error) {
	if store := c.Current(); store != nil {
		return store, nil
	}
	a := c.join()
	select {
	case <-a.done:
		return c.Current(), a.err
	case <-ctx.Done():
		return nil, failure.Join(ctx.Err(), c.Failure())
	}
}

// Failure says why there is no store, for a caller whose context has ended. It is nil before the first attempt, and after one has succeeded.
func (c *Conn) Failure() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.latest == nil || c.Current() != nil {
		return nil
	}
	return cmp.Or(c.failure, errConnecting)
}

// join returns the attempt that is under way or has succeeded, or else starts one.
func (c *Conn) join() *attempt {
	c.mu.Lock()
	defer c.mu.Unlock()
	next := &attempt{begins: time.Now(), done: make(chan struct{})}
	if c.latest != nil {
		select {
		case <-c.latest.done:
		default:
			return c.latest
		}
		if c.latest.err == nil {
			return c.latest
		}
		c.failure = c.latest.err
		if rested := c.latest.begins.Add(attemptInterval); rested.After(next.begins) {
			next.begins = rested
		}
	}
	c.latest = next
	go func() {
		defer close(next.done)
		tasks.Sleep(c.life, time.Until(next.begins))
		var store *Store
		if next.err = c.life.Err(); next.err == nil {
			store, next.err = c.connect(c.life)
		}
		c.store.Store(store)
	}()
	return next
}

// Close ends the attempt that is under way, and closes the driver if there is one.
func (c *Conn) Close(ctx context.Context) error {
	c.end()
	if c.Current() == nil {
		<-c.join().done
	}
	if store := c.Current(); store != nil {
		return store.Driver.Close(ctx)
	}
	return nil
}
