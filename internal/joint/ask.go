package joint

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/lazy"
	"github.com/distlock/distlock/internal/tasks"
)

const (
	// grace is how long the rest of a quorum is awaited once a majority has answered, in addition to the time that the majority took.
	grace = 50 * time.Millisecond
	// backlogLimit is the most requests that may wait for one server of a quorum, which may hang while the others go on.
	backlogLimit = 4096
)

var errNoAnswer = fmt.Errorf("%w: no answer in time", driver.ErrUnavailable)

type everyServerKey struct{}

// WithEveryServer makes a quorum wait for a slow minority too, for a third of the timeout.
// The checks at Open use it, because they would miss a server that answers after the majority.
func WithEveryServer(ctx context.Context) context.Context {
	return context.WithValue(ctx, everyServerKey{}, true)
}

func wantsEveryServer(ctx context.Context) bool { return ctx.Value(everyServerKey{}) != nil }

type answer[T any] struct {
	value T
	err   error
}

// answers has one answer for each member.
type answers[T any] []answer[T]

// ask runs call for every member at once. It returns as soon as enough members have given a value that
// decisive accepts, or too many have failed. Otherwise it waits for all, but not long for a minority.
//
// The calls that are still running then go on until ctx's deadline or the end of parent. If ctx ends first, they are cancelled.
func ask[T any](ctx, parent context.Context, d *Driver, decisive func(T) bool, call func(ctx context.Context, member int) (T, error)) answers[T] {
	type arrival struct {
		member int
		answer[T]
	}
	began, all, arrivals := time.Now(), make(answers[T], len(d.members)), make(chan arrival, len(d.members))
	deadline, limited := ctx.Deadline()
	if !limited {
		deadline = began.Add(d.config.Timeout)
	}
	for i, member := range d.members {
		all[i].err = errNoAnswer
		bounded, cancel := context.WithDeadline(parent, deadline)
		defer context.AfterFunc(ctx, cancel)()
		if member.inFlight.Add(1) > backlogLimit && !d.isMove() {
			cancel() // the call still runs, so that the member's driver can forget a claim
		}
		finish := func(value T, err error) {
			if err != nil && (failure.IsContextError(err) || tasks.Ended(bounded)) {
				err = failure.AsOutage(err)
			}
			cancel()
			member.inFlight.Add(-1)
			arrivals <- arrival{i, answer[T]{value, member.explain(err)}}
		}
		if !d.tasks.Go(func() { finish(call(bounded, i)) }) {
			finish(all[i].value, tasks.ErrClosed)
		}
	}

	var graceOver <-chan time.Time
	extra := grace
	if decisive == nil && wantsEveryServer(ctx) {
		extra = d.config.Timeout / 3
	}
	for accepted, answered, failed := 0, 0, 0; accepted < d.need && failed <= len(all)-d.need && answered+failed < len(all); {
		select {
		case a := <-arrivals:
			if all[a.member] = a.answer; a.err != nil {
				failed++
				continue
			}
			if decisive != nil && decisive(a.value) {
				accepted++
			}
			if answered++; answered == d.need && answered+failed < len(all) {
				graceOver = time.After(extra + time.Since(began))
			}
		case <-graceOver:
			return all
		case <-ctx.Done():
			return all
		}
	}
	return all
}

// askStores is ask for a request that belongs to no claim.
func askStores[T any](ctx context.Context, d *Driver, decisive func(T) bool, call func(ctx context.Context, store *lazy.Store, member int) (T, error)) answers[T] {
	return ask(ctx, d.life, d, decisive, func(ctx context.Context, member int) (none T, _ error) {
		store, err := d.members[member].Conn.Get(ctx)
		if err != nil {
			return none, err
		}
		return call(ctx, store, member)
	})
}

func always[T any](T) bool { return true }

func (m *Member) explain(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", m.Name, err)
}

// count returns how many members answered with a value that matches.
func (all answers[T]) count(matches func(T) bool) (count int) {
	for _, a := range all {
		if a.err == nil && matches(a.value) {
			count++
		}
	}
	return count
}

func (all answers[T]) firstFailure() error {
	for _, a := range all {
		if a.err != nil {
			return a.err
		}
	}
	return nil
}

// failure returns nil if enough members answered. It is a refusal only if the refusals alone are too many.
func (all answers[T]) failure(d *Driver) error {
	if all.count(always) >= d.need {
		return nil
	}
	outage, refusals := errNoAnswer, 0
	for _, a := range all {
		if a.err != nil && !errors.Is(a.err, driver.ErrUnavailable) {
			if refusals++; refusals > len(all)-d.need {
				return a.err
			}
		} else if a.err != nil && !errors.Is(a.err, errNoAnswer) {
			outage = a.err
		}
	}
	return outage
}
