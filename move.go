package distlock

import (
	"context"
	"errors"
	"fmt"
	"math"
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
)

const (
	// lastLevelTimeout bounds the levelling of a move's tokens during Close.
	lastLevelTimeout = 2 * time.Second
)

var (
	sideNames   = [2]string{"the old store", "the new store"}
	errNotApart = errors.New("the two stores already exclude each other, if only for the keys of package once, so there is nothing to move: use one URL, or give the new side a prefix of its own")
)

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
				return nil, fmt.Errorf("%s: %w", sideNames[i], failure.Unsupported("tokens"))
			}
		}
		return &driver.Connector{
			Guarantees: joint.KeptByAll(from.Guarantees(), to.Guarantees()),
			Connect:    func(ctx context.Context) (driver.Driver, error) { return connectMove(ctx, sides, config) },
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

func connectMove(ctx context.Context, sides []*Locker, config driver.Config) (driver.Driver, error) {
	if !config.InspectOnly {
		err := checkApart(ctx, sides)
		// Lease mode and another mode of one SQL server share their queues, and the other mode also takes the server's locks.
		other := slices.IndexFunc(sides, func(side *Locker) bool { return !side.Guarantees().SurvivesReconnect })
		if errors.Is(err, errNotApart) && other >= 0 && sides[1-other].Guarantees().SurvivesReconnect {
			store := sides[other].conn.Current()
			return oneSide{store.Driver, store.Info}, nil
		} else if err != nil {
			return nil, err
		}
	}
	from, to := &joint.Member{Name: sideNames[0], Conn: sides[0].conn}, &joint.Member{Name: sideNames[1], Conn: sides[1].conn}
	return joint.NewMove(ctx, from, to, config, func(ctx context.Context) (bool, error) { return takenInReverse(ctx, sides) })
}

// oneSide is the driver of a move that needs only one of its sides. That side's Locker closes it.
type oneSide struct {
	driver.Driver
	info driver.Info
}

func (o oneSide) Info() driver.Info         { return o.info }
func (oneSide) Close(context.Context) error { return nil }

// openMove is Open for "OLD -> NEW". If either URL asks to connect lazily, both do.
func openMove(ctx context.Context, urls []string, options []Option) (_ *Locker, err error) {
	if len(urls) != len(sideNames) {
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
			return nil, openError(fmt.Errorf("%s: %w", sideNames[i], errors.Unwrap(err)))
		}
	}
	return Move(ctx, sides[0], sides[1])
}

// checkApart refuses two stores that exclude each other, in which every claim would wait for itself.
// It tries both ways, because a quorum excludes one of its servers, but not the other way round.
func checkApart(ctx context.Context, sides []*Locker) error {
	for i, side := range sides {
		if _, err := side.conn.Get(ctx); err != nil {
			return fmt.Errorf("%s: %w", sideNames[i], err)
		}
	}
	once := min(sides[0].Guarantees().ResultBytes, sides[1].Guarantees().ResultBytes) > 0
	for first := range sides {
		if err := takeInBoth(ctx, sides, first, once); errors.Is(err, ErrLocked) {
			return errNotApart
		} else if err != nil {
			return err
		}
	}
	return nil
}

func takeInBoth(ctx context.Context, sides []*Locker, first int, once bool) error {
	name := probeName()
	for _, i := range []int{first, 1 - first} {
		lease, err := sides[i].probe(name, once).TryLock(joint.WithEveryServer(ctx))
		if err != nil {
			return fmt.Errorf("%s: %w", sideNames[i], errors.Unwrap(err))
		}
		defer func() { _ = lease.unlock(ctx, doReleaseTimeout) }() // a slow release goes on in the background
	}
	return nil
}

// takenInReverse says whether the new store is locked first. The order comes from
// an ID that each store keeps, because fleets may spell and order the URLs differently.
func takenInReverse(ctx context.Context, sides []*Locker) (bool, error) {
	var ids [len(sideNames)]string
	for i, side := range sides {
		ids[i] = fmt.Sprint(side.Guarantees().SurvivesReconnect) // for a store that keeps no results
		if side.Guarantees().ResultBytes > 0 {
			id, err := memo.KeyOf(side.Mutex, format.StoreIDKey, asInternal).Once(ctx, math.MaxInt64, func(context.Context) ([]byte, error) { return []byte(format.NewClaimID()), nil })
			if err != nil {
				return false, fmt.Errorf("%s: %w", sideNames[i], err)
			}
			ids[i] = string(id) + ids[i]
		}
	}
	return ids[1] < ids[0], nil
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
	failures := make([]error, len(sides))
	var closing sync.WaitGroup
	for i, side := range sides {
		side.endLife() // so that Close does not wait for a sweep
		closing.Go(func() { failures[i] = side.Close() })
	}
	closing.Wait()
	return errors.Join(failures...)
}
