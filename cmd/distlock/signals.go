package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"
)

// signals end the wait for the lock, in good order, and later belong to the command.
type signals struct {
	caught   chan os.Signal
	diverted chan struct{}
	waiting  context.Context
}

// catchSignals returns a context whose cause is the exit for a signal.
func catchSignals(ctx context.Context) (context.Context, *signals) {
	ctx, cancel := context.WithCancelCause(ctx)
	s := &signals{caught: make(chan os.Signal, 16), diverted: make(chan struct{}), waiting: ctx}
	for _, ending := range []os.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM} {
		if !signal.Ignored(ending) { // under nohup, the command must inherit that
			signal.Notify(s.caught, ending)
		}
	}
	go func() {
		select {
		case caught := <-s.caught:
			cancel(killedBy(caught.(syscall.Signal)))
		case <-s.diverted:
		}
	}()
	return ctx, s
}

// divert gives the caller all later signals, unless one has ended the wait.
func (s *signals) divert() (chan os.Signal, error) {
	select {
	case s.diverted <- struct{}{}:
		return s.caught, nil
	case <-s.waiting.Done():
		return nil, context.Cause(s.waiting)
	}
}
