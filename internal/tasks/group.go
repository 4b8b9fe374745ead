// Package tasks runs work under contexts. It owns a driver's goroutines, so that Close can wait for them.
package tasks

import (
	"context"
	"errors"
	"sync"
)

// ErrClosed is the result of work that was offered to a closed group.
var ErrClosed = errors.New("the connection is closed")

// A Group is a set of goroutines. The zero value is ready.
type Group struct {
	mu      sync.Mutex
	closed  bool
	running sync.WaitGroup
}

// Go runs task in a goroutine, unless the group is closed.
func (g *Group) Go(task func()) (started bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.closed {
		g.running.Go(task)
	}
	return !g.closed
}

// Await runs a call that ignores contexts, and returns when it does or when ctx ends.
func Await[T any](ctx context.Context, g *Group, call func() (T, error)) (T, error) {
	var (
		value, zero T
		err         error
		done        = make(chan struct{})
	)
	if !g.Go(func() { value, err = call(); close(done) }) {
		return zero, ErrClosed
	}
	select {
	case <-done:
		return value, err
	case <-ctx.Done():
		return zero, ctx.Err()
	}
}

// First calls ask for every target at once, and returns the first success or all the failures.
func First[T any](ctx context.Context, targets []string, ask func(context.Context, string) (T, error)) (T, error) {
	type answer struct {
		value T
		err   error
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	answers := make(chan answer, len(targets))
	for _, target := range targets {
		go func() {
			value, err := ask(ctx, target)
			answers <- answer{value, err}
		}()
	}
	var failed answer
	for range targets {
		a := <-answers
		if a.err == nil {
			return a.value, nil
		}
		failed.err = errors.Join(failed.err, a.err)
	}
	return failed.value, failed.err
}

// All calls do for every item at once, waits for the calls, and joins their errors.
func All[T any](items []T, do func(T) error) error {
	failures := make([]error, len(items))
	var calls sync.WaitGroup
	for i, item := range items {
		calls.Go(func() { failures[i] = do(item) })
	}
	calls.Wait()
	return errors.Join(failures...)
}

// Close refuses new tasks, and waits for the others until ctx ends.
func (g *Group) Close(ctx context.Context) {
	g.mu.Lock()
	g.closed = true
	g.mu.Unlock()
	done := make(chan struct{})
	go func() { g.running.Wait(); close(done) }()
	select {
	case <-done:
	case <-ctx.Done():
	}
}
