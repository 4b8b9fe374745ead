package distlock

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/joint"
	"github.com/distlock/distlock/internal/lockurl"
	"github.com/distlock/distlock/internal/memo"
	"github.com/distlock/distlock/internal/tasks"
)

// lastLevelTimeout bounds the levelling of a move's tokens during Close.
const lastLevelTimeout = 2 * time.Second

// Move returns a Locker that holds each lock in the stores of both from and to, as
// Open does for "OLD -> NEW". It excludes the processes that use only one of
// them, and keeps tokens rising from one store to the other. docs/moving.md has the steps.
//
// The new Locker takes over from and to, and closes them when it is closed. After an error
// they stay open. It uses the logger, hooks and owner of from, and is lazy if either has not connected yet.
func Move(ctx context.Context, from, to *Locker) (*Locker, error) {
	if from == nil || to == nil || from.sides != nil || to.sides != nil {
		return nil, openError(errors.New("a move needs two Lockers, each of one store: finish one move before you start the next"))
	}
	sides := []*Locker{from, to}
	l, err := New(ctx, func(config driver.Config) (*driver.Connector, error) {
		for i, side := range sides {
			if !side.Guarantees().Fencing {
				return nil, fmt.Errorf("%s: %w", joint.SideNames[i], failure.Unsupported("tokens"))
			}
		}
		return &driver.Connector{
			Guarantees: joint.KeptByAll(from.Guarantees(), to.Guarantees()),
			Connect: func(ctx context.Context) (driver.Driver, error) {
				return joint.NewMove(ctx, [2]joint.Side{from.asSide(), to.asSide()}, config)
			},
		}, nil
	}, func(config *lockerConfig) {
		*config = from.config
		config.lazy = from.Driver() == nil || to.Driver() == nil
	})
	if err == nil {
		l.sides = sides
	}
	return l, err
}

func (l *Locker) asSide() joint.Side {
	probe := func(ctx context.Context, name string, once bool) (unlock func(), _ error) {
		lease, err := l.probe(name, once).TryLock(ctx)
		// A slow release goes on in the background, and the probe's name would only puzzle the caller.
		return func() { _ = lease.unlock(ctx, doReleaseTimeout) }, cmp.Or(errors.Unwrap(err), err)
	}
	id := func() *memo.Key { return memo.KeyOf(l.Mutex, format.StoreIDKey, asInternal) }
	return joint.Side{Conn: l.conn, Probe: probe, ID: id}
}

// openMove is Open for "OLD -> NEW". If either URL asks to connect lazily, both do.
func openMove(ctx context.Context, urls []string, options []Option) (_ *Locker, err error) {
	if len(urls) != len(joint.SideNames) {
		return nil, openError(errors.New("the URL has more than one arrow: write OLD -> NEW, and finish one move before you start the next"))
	}
	for _, url := range urls {
		if target, _ := lockurl.Parse(url); strings.EqualFold(target.Params.Get("connect"), "lazy") {
			options = append(slices.Clip(options), WithLazyConnect())
		}
	}
	sides, failures := make([]*Locker, len(urls)), make([]error, len(urls))
	defer func() {
		if err != nil {
			_ = closeSides(slices.DeleteFunc(sides, func(side *Locker) bool { return side == nil })) // the first error says more
		}
	}()
	var opening sync.WaitGroup // together, because each new store waits for objections
	for i, url := range urls {
		opening.Go(func() { sides[i], failures[i] = Open(ctx, url, options...) })
	}
	opening.Wait()
	for i, err := range failures {
		if err != nil {
			return nil, openError(fmt.Errorf("%s: %w", joint.SideNames[i], errors.Unwrap(err)))
		}
	}
	return Move(ctx, sides[0], sides[1])
}

// startLastLevel levels a move's tokens once more. It returns a function that waits for that.
func (l *Locker) startLastLevel() (wait func()) {
	var levelling sync.WaitGroup
	if store := l.conn.Current(); l.sides != nil && store != nil && !l.config.InspectOnly {
		levelling.Go(func() {
			ctx, cancel := context.WithTimeout(l.life, lastLevelTimeout)
			defer cancel()
			if _, err := store.Tokens.Raise(ctx, 0); err != nil {
				l.config.Logger.Warn("distlock: closed before the stores' tokens were levelled; run distlock level before the next deploy", "error", err)
			}
		})
	}
	return levelling.Wait
}

func closeSides(sides []*Locker) error {
	return tasks.All(sides, func(side *Locker) error {
		side.endLife() // so that Close does not wait for a sweep
		return side.Close()
	})
}
