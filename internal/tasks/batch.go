package tasks

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"
)

// ErrNotSent marks the error of a request that never reached Send.
var ErrNotSent = errors.New("the request was not sent")

// inlineMargin is how far off a deadline must be for its request to go inline. Interrupting a request costs more than two goroutine switches.
const inlineMargin = 250 * time.Millisecond

// A Batcher collects the requests that arrive while one batch is in flight, and sends them together.
// A lone request is sent at once. Set its fields before the first Do.
type Batcher[T any] struct {
	// Send carries out the requests and writes each one's result into it.
	// ctx ends only for a lone request, and only if Inline is set.
	Send func(ctx context.Context, requests []T)
	// Inline says that Send returns as soon as its context ends. A lone request
	// then goes out on its caller's goroutine, which saves two goroutine switches.
	Inline bool
	// Limit is the most requests in one batch.
	Limit int
	// OvertakeAfter, if positive, is how long a batch in flight may delay the next one.
	OvertakeAfter time.Duration
	Tasks         *Group

	mu     sync.Mutex // guards the fields below
	queue  []*call[T]
	sender uint64    // counts senders; all but the newest stop after their batch
	sentAt time.Time // of the newest sender's batch; zero if there is no sender
}

type call[T any] struct {
	request T
	err     error
	done    chan struct{}
}

// Do returns nil once Send has dealt with request. After an error the request
// is either in flight or will never be sent, and the caller must not touch it.
// One caller's context never affects another's request.
func (b *Batcher[T]) Do(ctx context.Context, request T) error {
	if err := ctx.Err(); err != nil {
		return fmt.Errorf("%w: %w", ErrNotSent, err)
	}
	deadline, limited := ctx.Deadline()
	b.mu.Lock()
	now := time.Now()
	idle := b.sentAt.IsZero() || b.OvertakeAfter > 0 && now.Sub(b.sentAt) > b.OvertakeAfter
	if idle {
		b.sender++
		b.sentAt = now
	}
	sender := b.sender
	if idle && b.Inline && len(b.queue) == 0 && (!limited || deadline.Sub(now) > inlineMargin) {
		b.mu.Unlock()
		b.Send(ctx, []T{request})
		b.mu.Lock()
		defer b.mu.Unlock()
		if b.continuesLocked(sender) {
			b.startSenderLocked()
		}
		return nil
	}
	c := &call[T]{request: request, done: make(chan struct{})}
	b.queue = append(b.queue, c)
	if idle {
		b.startSenderLocked()
	}
	b.mu.Unlock()

	select {
	case <-c.done:
		return c.err
	case <-ctx.Done():
		b.mu.Lock()
		defer b.mu.Unlock()
		if i := slices.Index(b.queue, c); i >= 0 {
			b.queue = slices.Delete(b.queue, i, i+1)
			return fmt.Errorf("%w: %w", ErrNotSent, ctx.Err())
		}
		return ctx.Err()
	}
}

// continuesLocked reports whether a sender has more to send. Otherwise the sender must stop.
func (b *Batcher[T]) continuesLocked(sender uint64) bool {
	if sender == b.sender && len(b.queue) == 0 {
		b.sentAt = time.Time{}
	}
	return sender == b.sender && len(b.queue) > 0
}

func (b *Batcher[T]) startSenderLocked() {
	sender := b.sender
	if b.Tasks.Go(func() { b.drain(sender) }) {
		return
	}
	for _, c := range b.queue {
		c.err = ErrClosed
		close(c.done)
	}
	b.queue, b.sentAt = nil, time.Time{}
}

func (b *Batcher[T]) drain(sender uint64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for b.continuesLocked(sender) {
		size := min(len(b.queue), b.Limit)
		calls := b.queue[:size:size]
		b.queue, b.sentAt = b.queue[size:], time.Now()
		b.mu.Unlock()

		requests := make([]T, len(calls))
		for i, c := range calls {
			requests[i] = c.request
		}
		b.Send(context.Background(), requests)
		for _, c := range calls {
			close(c.done)
		}
		clear(calls)
		b.mu.Lock()
	}
}
