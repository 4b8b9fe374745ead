package distlock

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/result"
)

const (
	maxKeep = 100 * 365 * 24 * time.Hour
	// savePatience is how long a result is still offered to the store after its function's context has ended.
	savePatience = 2 * time.Second
)

// Once implements [result.Keeper], through which package once reaches it.
func (m *mutex) Once(ctx context.Context, keep time.Duration, try bool, fn func(context.Context) ([]byte, error)) ([]byte, error) {
	l, limit := m.locker, m.locker.info.Guarantees.ResultBytes
	m.once, m.try = true, m.try || try
	if m.require(limit > 0, "place for results"); m.err == nil && keep <= 0 {
		m.err = fmt.Errorf("a result cannot be kept for %v: give a positive time", keep)
	}
	if m.err != nil {
		return nil, wrap("once", m.name, m.err)
	}
	l.startSweeping()
	var made []byte
	stored, err := m.glance(ctx)
	if stored == nil && err == nil {
		stored, made, err = m.produce(ctx, min(max(keep, time.Millisecond), maxKeep), fn)
	}
	if errors.Is(err, ErrLocked) && stored == nil { // the holder may be another repeat, which only looks
		m.try = true
		stored, _ = m.glance(ctx)
	}
	if stored == nil {
		return nil, err
	}
	kept, unreadable := result.Decode(stored, limit)
	if made == nil {
		return kept, wrap("once", m.name, unreadable)
	}
	return made, both(err, wrap("once", m.name, unreadable))
}

// glance looks for a result without the lock, so that repeats do not wait for
// each other. It fails only if that used up the caller's wait: the lock gives
// any other failure its meaning.
func (m *mutex) glance(ctx context.Context) ([]byte, error) {
	l, began := m.locker, time.Now()
	if ctx.Err() != nil || l.renewing.Err() != nil {
		return nil, nil
	}
	bounded, cancel := context.WithTimeout(ctx, min(l.config.Timeout, cmp.Or(m.wait, l.config.Timeout)))
	defer cancel()
	stored, err := l.info.Results.Load(bounded, m.name)
	left := m.wait - time.Since(began)
	if err != nil && (ctx.Err() != nil || m.try && bounded.Err() != nil || m.wait > 0 && left <= 0) {
		return nil, wrap("once", m.name, both(whyEnded(ctx), asOutage(err)))
	}
	if m.wait > 0 {
		WithWait(left)(&m.lockConfig)
	}
	return stored, nil
}

// produce looks again under the lock, and otherwise runs fn. made is nil unless fn succeeded.
func (m *mutex) produce(ctx context.Context, keep time.Duration, fn func(context.Context) ([]byte, error)) (stored, made []byte, err error) {
	l := m.locker
	err = m.do(ctx, func(ctx context.Context) error {
		err := l.persist(ctx, func(ctx context.Context) (err error) {
			stored, err = l.info.Results.Load(ctx, m.name)
			return err
		})
		if err != nil || stored != nil {
			return wrap("once", m.name, err)
		}
		value, err := fn(ctx)
		if err != nil {
			return err
		}
		if made = value; made == nil {
			made = []byte{}
		}
		stored = result.Encode(made, l.info.Guarantees.ResultBytes)
		return m.save(ctx, stored, keep)
	}, false)
	return stored, made, err
}

// save outlasts ctx a little, since the work is done. The token keeps a late result from doing harm.
func (m *mutex) save(ctx context.Context, stored []byte, keep time.Duration) error {
	l := m.locker
	saving, cancel := context.WithCancel(l.life)
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(savePatience, cancel) })()
	err := l.persist(saving, func(call context.Context) error {
		return l.info.Results.Save(call, driver.Result{Key: m.name, Value: stored, Token: leaseIn(ctx).token, Keep: keep})
	})
	if err != nil {
		if isContextError(err) {
			err = asOutage(err)
		}
		return wrap("once", m.name, fmt.Errorf("the function ran, but its result may not be kept: %w", err))
	}
	l.sweepWithin(keep)
	return nil
}

// persist repeats call through an outage, until ctx ends.
func (l *Locker) persist(ctx context.Context, call func(context.Context) error) error {
	for failures := 1; ; failures++ {
		bounded, cancel := context.WithTimeout(ctx, l.config.Timeout)
		err := call(bounded)
		cancel()
		if err == nil || !errors.Is(err, ErrUnavailable) && !isContextError(err) {
			return err
		}
		select {
		case <-time.After(backoff(failures)):
		case <-ctx.Done():
			return both(whyEnded(ctx), asOutage(err))
		}
	}
}
