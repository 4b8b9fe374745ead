package distlock

import (
	"context"
	"errors"
	"fmt"
)

var errNoAnswer = fmt.Errorf("%w: no answer in time", ErrUnavailable)

func wrap(operation, name string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("distlock: %s %.80q: %w", operation, name, err)
}

// asOutage marks err as an outage. It hides the context errors of the core's
// own timeouts, which a caller would take for those of its context.
func asOutage(err error) error {
	if !errors.Is(err, ErrUnavailable) {
		return fmt.Errorf("%w: %s", ErrUnavailable, err.Error())
	}
	if isContextError(err) {
		return outageError(err.Error())
	}
	return err
}

type outageError string

func (e outageError) Error() string { return string(e) }
func (outageError) Unwrap() error   { return ErrUnavailable }

func isContextError(err error) bool {
	return errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled)
}

// whyEnded returns the error of a context that has ended, with its cause.
func whyEnded(ctx context.Context) error {
	return both(ctx.Err(), context.Cause(ctx))
}

// both returns an error that matches first and second, either of which may be nil.
func both(first, second error) error {
	switch {
	case second == nil || errors.Is(first, second):
		return first
	case first == nil || errors.Is(second, first):
		return second
	}
	return fmt.Errorf("%w: %w", first, second)
}
