package conformance

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"github.com/distlock/distlock"
)

// An adapter makes another primitive look like a Mutex, so that the checks of a Mutex apply to it.
type adapter string

const (
	plain adapter = ""
	// asReader makes one contender a reader, and all the others writers.
	asReader adapter = "Reader"
	// asPermit uses a Semaphore with one permit.
	asPermit adapter = "Semaphore"
)

func (a adapter) offered(g distlock.Guarantees) bool {
	return (a != asReader || g.Readers) && (a != asPermit || g.Permits)
}

// roles records the reader of each name, which is the first Locker that asks for
// the name. That Locker reads with one lease at a time, and writes otherwise.
type roles struct {
	adapter
	mu      sync.Mutex // guards readers and their fields
	readers map[string]*readerRole
}

type readerRole struct {
	locker    *distlock.Locker // nil if the reader is in another process
	acquiring bool
	lease     *distlock.Lease
}

func newRoles(a adapter) *roles { return &roles{adapter: a, readers: map[string]*readerRole{}} }

// claimReader returns the reader's role if locker may read now, and nil if it must write.
func (r *roles) claimReader(locker *distlock.Locker, name string) *readerRole {
	r.mu.Lock()
	defer r.mu.Unlock()
	reader := cmp.Or(r.readers[name], &readerRole{locker: locker})
	r.readers[name] = reader
	if reader.locker != locker || reader.acquiring ||
		reader.lease != nil && !errors.Is(context.Cause(reader.lease.Context()), distlock.ErrUnlocked) {
		return nil
	}
	reader.acquiring = true
	return reader
}

// A contender is a Locker whose Mutex, Do and TryDo go through the adapter.
type contender struct {
	*distlock.Locker
	roles *roles
}

func (c contender) Mutex(name string, options ...distlock.LockOption) distlock.Mutex {
	switch c.roles.adapter {
	case asReader:
		return readerOrWriter{c, name, c.RWMutex(name, options...)}
	case asPermit:
		return c.Semaphore(name, 1, options...)
	}
	return c.Locker.Mutex(name, options...)
}

func (c contender) Do(ctx context.Context, name string, fn func(context.Context) error) error {
	if c.roles.adapter == plain {
		return c.Locker.Do(ctx, name, fn)
	}
	return withLock(ctx, c.Mutex(name).Lock, fn)
}

func (c contender) TryDo(ctx context.Context, name string, fn func(context.Context) error) error {
	if c.roles.adapter == plain {
		return c.Locker.TryDo(ctx, name, fn)
	}
	return withLock(ctx, c.Mutex(name).TryLock, fn)
}

type lockFunc = func(context.Context) (*distlock.Lease, error)

func withLock(ctx context.Context, lock lockFunc, fn func(context.Context) error) error {
	lease, err := lock(ctx)
	if err != nil {
		return err
	}
	return errors.Join(fn(lease.Context()), lease.Unlock(ctx))
}

type readerOrWriter struct {
	contender contender
	name      string
	rw        distlock.RWMutex
}

func (m readerOrWriter) Lock(ctx context.Context) (*distlock.Lease, error) {
	return m.take(ctx, m.rw.RLock, m.rw.Lock)
}

func (m readerOrWriter) TryLock(ctx context.Context) (*distlock.Lease, error) {
	return m.take(ctx, m.rw.TryRLock, m.rw.TryLock)
}

func (m readerOrWriter) take(ctx context.Context, read, write lockFunc) (*distlock.Lease, error) {
	roles := m.contender.roles
	reader := roles.claimReader(m.contender.Locker, m.name)
	if reader == nil {
		return write(ctx)
	}
	lease, err := read(ctx)
	roles.mu.Lock()
	defer roles.mu.Unlock()
	reader.acquiring, reader.lease = false, lease
	return lease, err
}
