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
	// linger is how long the rest of a quorum is usually awaited once a majority has answered.
	linger = 50 * time.Millisecond
	// backlogLimit is the most requests that may wait for one server of a quorum, which may hang while the others go on.
	backlogLimit = 4096
)

var errNoAnswer = fmt.Errorf("%w: no answer in time", driver.ErrUnavailable)

// A patience says what becomes of the calls that are still running once enough members have answered.
type patience struct {
	// They are awaited for as long again as the others took, and for linger on top, or until woken receives.
	linger time.Duration
	woken  <-chan struct{}
	// After that they go on in the background, until life ends.
	life context.Context
}

func usual(life context.Context) patience { return patience{linger: linger, life: life} }

// thorough is for the checks at Open, which would miss a server that answers after the majority.
func (d *Driver) thorough(life context.Context) patience {
	return patience{linger: d.config.Timeout / 3, life: life}
}

type answer[T any] struct {
	value T
	err   error
}

// answers has one answer for each member.
type answers[T any] []answer[T]

// ask runs call for every member at once, under ctx's deadline. If ctx ends before it returns, it cancels the calls.
// It returns as soon as too many have failed, or enough have answered and settled accepts the answers so far.
// Otherwise, or if settled is nil, it waits for the rest as patience says.
func ask[T any](
	ctx context.Context, d *Driver, patience patience, settled func(answers[T]) bool,
	call func(ctx context.Context, member int) (T, error),
) answers[T] {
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
		bounded, cancel := context.WithDeadline(patience.life, deadline)
		defer context.AfterFunc(ctx, cancel)()
		backlog := member.inFlight.Add(1)
		if backlog > backlogLimit && d.spare > 0 {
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

	var lingered <-chan time.Time
	var woken <-chan struct{}
	for answered, failed := 0, 0; failed <= d.spare && answered+failed < len(all); {
		select {
		case a := <-arrivals:
			all[a.member] = a.answer
			if a.err != nil {
				failed++
				continue
			}
			answered++
			if answered >= d.need && settled != nil && settled(all) {
				return all
			} else if answered == d.need {
				lingered, woken = time.After(patience.linger+time.Since(began)), patience.woken
			}
		case <-lingered:
			return all
		case <-woken:
			return all
		case <-ctx.Done():
			return all
		}
	}
	return all
}

// askStores is ask for a request that belongs to no claim.
func askStores[T any](
	ctx context.Context, d *Driver, settled func(answers[T]) bool,
	call func(ctx context.Context, store *lazy.Store, member int) (T, error),
) answers[T] {
	return ask(ctx, d, usual(d.life), settled, onStore(d, call))
}

// onStore gives call the member's store, and connects to that first if need be.
func onStore[T any](
	d *Driver, call func(ctx context.Context, store *lazy.Store, member int) (T, error),
) func(context.Context, int) (T, error) {
	return func(ctx context.Context, member int) (none T, _ error) {
		store, err := d.members[member].Conn.Get(ctx)
		if err != nil {
			return none, err
		}
		return call(ctx, store, member)
	}
}

func always[T any](T) bool { return true }
func isTrue(b bool) bool   { return b }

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

// failure returns nil if enough members answered. It is a refusal only if the refusals alone are too many.
func (all answers[T]) failure(d *Driver) error {
	if all.count(always) >= d.need {
		return nil
	}
	outage, refusals := errNoAnswer, 0
	for _, a := range all {
		if a.err != nil && !errors.Is(a.err, driver.ErrUnavailable) {
			refusals++
			if refusals > d.spare {
				return a.err
			}
		} else if a.err != nil && !errors.Is(a.err, errNoAnswer) {
			outage = a.err
		}
	}
	return outage
}
