package distlock

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/distlock/distlock/internal/failure"
)

type multiMutex struct {
	whole *mutex // holds the options, and the first name for use in errors
	names []string
}

func (m *multiMutex) Lock(ctx context.Context) (*Lease, error) { return m.acquire(ctx, m.whole.try) }

func (m *multiMutex) TryLock(ctx context.Context) (*Lease, error) { return m.acquire(ctx, true) }

func (m *multiMutex) acquire(ctx context.Context, try bool) (*Lease, error) {
	if m.whole.err != nil {
		return nil, failure.Wrap("lock", m.whole.name, m.whole.err)
	}
	began := time.Now()
	for {
		whole := newLease(ctx, m.whole, false)
		err := m.takeAll(ctx, whole, try, began)
		if err == nil {
			return whole, nil
		}
		lost := errors.Is(context.Cause(whole.Context()), ErrLost)
		_ = whole.unlock(ctx, withdrawalTimeout) // a slow release goes on in the background
		switch {
		case !lost || ctx.Err() != nil:
			return nil, err
		case try || m.whole.wait > 0 && time.Since(began) >= m.whole.wait:
			return nil, failure.Wrap("lock", m.whole.name,
				fmt.Errorf("%w: one name was lost before the last was taken", ErrUnavailable))
		}
	}
}

// takeAll stops waiting as soon as a name that it has is lost.
func (m *multiMutex) takeAll(ctx context.Context, whole *Lease, try bool, began time.Time) error {
	l := m.whole.locker
	waiting, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	defer context.AfterFunc(whole.ctx.Context, func() { stop(context.Cause(whole.ctx.Context)) })()
	for _, name := range m.names {
		single := newMutex(l, name, nil)
		single.label = m.whole.label
		if m.whole.wait > 0 {
			// If earlier names have used up the wait, this one is still tried once.
			WithWait(m.whole.wait - time.Since(began))(&single.lockConfig)
		}
		part := newLease(ctx, single, false)
		part.whole = whole
		if err := single.take(waiting, part, try); err != nil {
			return err
		}
	}
	if whole.Context().Err() != nil {
		return failure.Wrap("lock", m.whole.name, context.Cause(whole.Context()))
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, part := range whole.parts {
		part.mutex.maxHold = m.whole.maxHold
		part.startLimitLocked(time.Now())
	}
	return nil
}
