package distlock

import (
	"context"
	"errors"
	"iter"
	"slices"
	"time"

	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/tasks"
)

const watchInterval = 500 * time.Millisecond

// A watch inspects one name on behalf of all of a Locker's watchers. The Locker's mutex guards it.
type watch struct {
	watchers int
	stop     context.CancelFunc
	next     *reading // the reading that has not begun yet
}

// A reading is one inspection. Its other fields are set before done is closed.
type reading struct {
	done chan struct{}
	line Line
	err  error
}

// Watch yields who holds the lock on name and who waits for it, and then yields again
// within about a second of each change. A state that lasts less than that may be
// missed. All of a Locker's watchers of one name share one [Locker.Inspect] every half second.
//
// Watch yields an error once at the start of an outage or a refusal, goes on, and yields
// the state again when the store is back. It stops when ctx ends. [ErrClosed],
// [ErrInvalidName] and [errors.ErrUnsupported] are its last item.
func (l *Locker) Watch(ctx context.Context, name string) iter.Seq2[Line, error] {
	return func(yield func(Line, error) bool) {
		w, current := l.joinWatch(name)
		if w == nil {
			yield(Line{Name: name}, failure.Wrap("watch", name, ErrClosed))
			return
		}
		defer l.leaveWatch(name, w)
		for shown := (*reading)(nil); ctx.Err() == nil; {
			select {
			case <-current.done:
			case <-l.accepting.Done():
				current = &reading{line: Line{Name: name}, err: ErrClosed}
			case <-ctx.Done():
				return
			}
			if line := current.line; current.differs(shown) {
				line.Holders, line.Waiters = slices.Clone(line.Holders), slices.Clone(line.Waiters)
				if !yield(line, failure.Wrap("watch", name, current.err)) || current.final() {
					return
				}
			}
			l.mu.Lock()
			shown, current = current, w.next
			l.mu.Unlock()
		}
	}
}

func (r *reading) final() bool {
	return errors.Is(r.err, ErrClosed) || errors.Is(r.err, ErrInvalidName) || errors.Is(r.err, errors.ErrUnsupported)
}

func (r *reading) differs(shown *reading) bool {
	if shown == nil || r.final() || (r.err == nil) != (shown.err == nil) ||
		errors.Is(r.err, ErrUnavailable) != errors.Is(shown.err, ErrUnavailable) {
		return true
	}
	same := func(a, b Claimant) bool {
		a.stored.OtherLocks = b.stored.OtherLocks // that number follows other names
		return a.stored == b.stored
	}
	return !slices.EqualFunc(r.line.Holders, shown.line.Holders, same) ||
		!slices.EqualFunc(r.line.Waiters, shown.line.Waiters, same)
}

// joinWatch returns the name's watch and a reading that begins after this call, or nil if the Locker is closing.
func (l *Locker) joinWatch(name string) (*watch, *reading) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closing {
		return nil, nil
	}
	w := l.watches[name]
	if w == nil {
		ctx, stop := context.WithCancel(l.accepting)
		w = &watch{stop: stop, next: &reading{done: make(chan struct{})}}
		l.watches[name] = w
		l.goroutines.Go(func() { l.runWatch(ctx, name, w) })
	}
	w.watchers++
	return w, w.next
}

func (l *Locker) leaveWatch(name string, w *watch) {
	l.mu.Lock()
	defer l.mu.Unlock()
	w.watchers--
	if w.watchers == 0 {
		w.stop()
		delete(l.watches, name)
	}
}

func (l *Locker) runWatch(ctx context.Context, name string, w *watch) {
	var failing bool
	defer l.outage.forget(&failing)
	for {
		l.mu.Lock()
		r := w.next
		w.next = &reading{done: make(chan struct{})}
		l.mu.Unlock()
		if r.line, r.err = l.inspect(ctx, name, l.config.Timeout); ctx.Err() != nil {
			return
		}
		if !r.final() {
			l.outage.note(&failing, r.err)
		}
		close(r.done)
		if !tasks.Sleep(ctx, watchInterval) {
			return
		}
	}
}
