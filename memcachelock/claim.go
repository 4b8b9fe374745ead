package memcachelock

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/tasks"
)

const (
	// placeholder is the value of a lock that anyone may take. It is a stored format.
	//
	// If a claim were stored with "add", a delayed request could arrive after the
	// claim's release, and hold the lock for a TTL. So only the placeholder is added.
	// The claim replaces it with "cas", which fails if the item has changed since.
	placeholder         = "distlock:vacant"
	placeholderLifetime = 4

	// expired is the lifetime that turns "cas" into a conditional delete.
	expired = -1

	pollInterval = 100 * time.Millisecond
)

// A claim holds the lock while the item under key has the claim's value.
type claim struct {
	store      *store
	key, value string
	granted    bool // Try has reported a hold
	// renewedUntil is the expiry that the latest successful renewal gave.
	renewedUntil atomic.Pointer[time.Time]

	// busy is a mutex that guards the fields below. A Try or Release holds it, and may outlast its caller.
	busy      chan struct{}
	contended bool // the last read found another holder
	written   bool // value may be in the store, or on its way
}

// run calls work in a goroutine, because the client takes no contexts. It first waits
// for the claim's earlier calls, and for a free connection slot.
func run[T any](ctx context.Context, c *claim, work func() (T, error)) (T, error) {
	return inSlots(ctx, c.store, []chan struct{}{c.busy, c.store.calls}, work)
}

func inSlots[T any](ctx context.Context, s *store, semaphores []chan struct{}, work func() (T, error)) (T, error) {
	return tasks.Await(ctx, &s.tasks, func() (none T, _ error) {
		for _, semaphore := range semaphores {
			select {
			case semaphore <- struct{}{}:
				defer func() { <-semaphore }()
			case <-ctx.Done():
				return none, ctx.Err()
			}
		}
		value, err := work()
		return value, s.classify(err)
	})
}

func (c *claim) Try(ctx context.Context, _ bool) (driver.Status, error) {
	status, err := run(ctx, c, func() (driver.Status, error) {
		for ctx.Err() == nil {
			if status, err := c.acquire(ctx); !isConflict(err) {
				return status, err
			}
		}
		return driver.Status{}, ctx.Err()
	})
	c.granted = status.Held
	return status, err
}

func (c *claim) acquire(ctx context.Context) (driver.Status, error) {
	s := c.store
	if !c.contended {
		err := s.client.Add(&memcache.Item{Key: c.key, Value: []byte(placeholder), Expiration: placeholderLifetime})
		if err != nil && !errors.Is(err, memcache.ErrNotStored) {
			return driver.Status{}, err
		}
	}
	item, found, err := s.get(c.key)
	c.contended = err == nil && !c.mayReplace(item)
	if c.contended {
		return driver.Status{Recheck: pollInterval/2 + rand.N(pollInterval)}, nil
	}
	// If the caller has gone, taking the lock would only delay others.
	if err = errors.Join(err, ctx.Err()); err != nil {
		return driver.Status{}, err
	}
	c.written = true
	expires, err := c.replace(item, s.lifetime)
	return driver.Status{Held: err == nil, Expires: expires, Evidence: found}, err
}

func (c *claim) mayReplace(item *memcache.Item) bool {
	return string(item.Value) == placeholder || string(item.Value) == c.value
}

// replace stores the claim if item has not changed since it was read.
func (c *claim) replace(item *memcache.Item, lifetime int32) (expires time.Time, err error) {
	expires = time.Now().Add(c.store.ttl)
	item.Value, item.Flags, item.Expiration = []byte(c.value), 0, lifetime
	return expires, c.store.compareAndSwap(item)
}

func (s *store) compareAndSwap(item *memcache.Item) error {
	err := s.client.CompareAndSwap(item)
	if item.CasID == 0 && errors.Is(err, memcache.ErrCASConflict) {
		return errNoCAS
	}
	return err
}

// extend gives the claim's hold a new lifetime, or returns ErrLost.
func (c *claim) extend(ctx context.Context, lifetime int32) (time.Time, error) {
	for ctx.Err() == nil {
		// When renewals are slow they overlap, and doing each other's work again would make them slower still.
		if expires := c.renewedUntil.Load(); lifetime != expired && expires != nil && time.Until(*expires) > c.store.ttl*4/5 {
			return *expires, nil
		}
		item, err := c.store.client.Get(c.key)
		if errors.Is(err, memcache.ErrCacheMiss) {
			return time.Time{}, driver.ErrLost
		} else if err != nil {
			return time.Time{}, err
		}
		// A release also removes a placeholder, which a delayed "cas" of this claim could still replace.
		held := string(item.Value) == c.value
		if !held && (lifetime != expired || !c.mayReplace(item)) {
			return time.Time{}, driver.ErrLost
		}
		expires, err := c.replace(item, lifetime)
		if err == nil && !held {
			err = driver.ErrLost
		} else if err == nil {
			c.renewedUntil.Store(&expires)
		}
		if !isConflict(err) {
			return expires, err
		}
	}
	return time.Time{}, ctx.Err()
}

func (c *claim) Release(ctx context.Context) error {
	_, err := run(ctx, c, func() (time.Time, error) {
		if !c.written {
			return time.Time{}, nil
		}
		return c.extend(ctx, expired)
	})
	if errors.Is(err, driver.ErrLost) && !c.granted {
		return nil
	}
	return err
}
