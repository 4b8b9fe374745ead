package joint

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/lazy"
	"github.com/distlock/distlock/internal/memo"
	"github.com/distlock/distlock/internal/tasks"
	"github.com/distlock/distlock/internal/turn"
)

const longestPermitPoll = 50 * time.Millisecond

// SideNames say in errors which store of a move is meant.
var SideNames = [2]string{"the old store", "the new store"}

var errNotApart = errors.New("the two stores already exclude each other, if only for the keys of package once, " +
	"so there is nothing to move: use one URL, or give the new side a prefix of its own")

// A Side is one Locker of a move.
type Side struct {
	Conn *lazy.Conn
	// Probe is TryLock for a lock of the library's own.
	Probe func(ctx context.Context, name string, once bool) (unlock func(), err error)
	// ID returns the key of the result that keeps the store's random ID.
	ID func() *memo.Key
}

func (s Side) guarantees() driver.Guarantees { return s.Conn.Current().Guarantees }

// move is the policy that needs both of its members.
type move struct {
	sides    [2]Side
	reversed atomic.Bool // the new store is taken first
}

// NewMove returns a driver that holds on both sides, which the caller closes afterwards.
func NewMove(ctx context.Context, sides [2]Side, config driver.Config) (driver.Driver, error) {
	m := &move{sides: sides}
	var members []*Member
	for i, side := range sides {
		members = append(members, &Member{Name: SideNames[i], Conn: side.Conn})
		if _, err := side.Conn.Get(ctx); err != nil {
			return nil, members[i].explain(err)
		}
	}
	if !config.InspectOnly {
		// It tries both ways, because a quorum excludes one of its servers, but not the other way round.
		err := m.checkApart(ctx, 0, 1)
		if err == nil {
			err = m.checkApart(ctx, 1, 0)
		}
		// Lease mode and another mode of one SQL server share their queues. The other mode also takes the server's locks.
		for i, side := range sides {
			if errors.Is(err, errNotApart) && !side.guarantees().SurvivesReconnect && sides[1-i].guarantees().SurvivesReconnect {
				return oneSide{side.Conn.Current().Driver, side.Conn.Current().Info}, nil
			}
		}
		if err != nil {
			return nil, err
		}
	}
	return start(ctx, m, members, len(members), config)
}

// oneSide is the driver of a move that needs only one of its sides. That side's Locker closes it.
type oneSide struct {
	driver.Driver
	info driver.Info
}

func (o oneSide) Info() driver.Info         { return o.info }
func (oneSide) Close(context.Context) error { return nil }

// thoroughKey marks the context of a probe, which reaches a quorum through that side's Locker.
type thoroughKey struct{}

// checkApart refuses two stores that exclude each other, in which every claim would wait for itself.
func (m *move) checkApart(ctx context.Context, order ...int) error {
	name := strconv.FormatInt(rand.Int64(), 10) // an empty prefix on Postgres allows only numbers
	once := min(m.sides[0].guarantees().ResultBytes, m.sides[1].guarantees().ResultBytes) > 0
	for _, i := range order {
		unlock, err := m.sides[i].Probe(context.WithValue(ctx, thoroughKey{}, true), name, once)
		if errors.Is(err, failure.ErrLocked) {
			return errNotApart
		} else if err != nil {
			return fmt.Errorf("%s: %w", SideNames[i], err)
		}
		defer unlock()
	}
	return nil
}

// refresh finds the order in which the stores are taken. It comes from an ID that
// each store keeps, because fleets may spell and order the URLs differently.
func (m *move) refresh(ctx context.Context) error {
	newID := func(context.Context) ([]byte, error) { return []byte(format.NewClaimID()), nil }
	var ids [2]string
	for i, side := range m.sides {
		ids[i] = fmt.Sprint(side.guarantees().SurvivesReconnect) // for a store that keeps no results
		if side.guarantees().ResultBytes > 0 {
			id, err := side.ID().Once(ctx, math.MaxInt64, newID)
			if err != nil {
				return fmt.Errorf("%s: %w", SideNames[i], err)
			}
			ids[i] = string(id) + ids[i]
		}
	}
	m.reversed.Store(ids[1] < ids[0])
	return nil
}

// holds allows for a process that uses one store, and so holds there alone.
func (*move) holds(shown, holding, _ int) bool { return holding == shown }

func (*move) close(context.Context) error { return nil }

// try waits in the first store's queue, and keeps that hold while it waits in the second's.
// Every process takes the stores in the same order, so they cannot deadlock.
func (m *move) try(ctx context.Context, c *claim, wait bool) (driver.Status, error) {
	if reversed := m.reversed.Load(); reversed != c.reversed {
		c.reversed = reversed
		c.restart.Store(true)
	}
	first, second := c.parts[0], c.parts[1]
	if c.reversed {
		first, second = second, first
	}
	if c.first.Held && !c.restart.Load() {
		if err := first.renew(ctx); errors.Is(err, driver.ErrLost) {
			c.restart.Store(true)
		} else if err != nil {
			return c.giveWay(ctx, first.member.explain(err))
		}
	}
	if err := c.startAgain(ctx); err != nil {
		return driver.Status{}, err
	}
	if !c.first.Held {
		status, err := first.try(ctx, wait)
		if err != nil || !status.Held {
			return status, first.member.explain(err)
		}
		c.first = status
		c.awaitLowerPermits(ctx, first.member, second.member)
	}

	status, err := second.try(ctx, wait)
	err = second.member.explain(err)
	if errors.Is(err, driver.ErrCapacity) || err == nil && !status.Held {
		return status, err
	} else if err == nil {
		status, err = c.grant(ctx, max(c.first.Sequence, status.Sequence), least(c.first.Recheck, status.Recheck))
	}
	if err != nil {
		return c.giveWay(ctx, err)
	}
	return status, nil
}

// awaitLowerPermits keeps the order of permits that the first store has admitted together. If one with a greater
// number reached the second store first, it could use up the room of one with a lower number. The wait is bounded,
// because the lower permit may belong to a process that has died, or that uses only the first store.
func (c *claim) awaitLowerPermits(ctx context.Context, first, second *Member) {
	if c.request.Permits < 2 || c.driver.info.Inspector == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, c.driver.config.Timeout/3)
	defer cancel()
	for polls := 0; ; polls++ {
		admitted, _ := c.lowerPermits(ctx, first)
		if admitted == 0 {
			return
		}
		held, waiting := c.lowerPermits(ctx, second)
		if held+waiting >= admitted || !tasks.Sleep(ctx, failure.Backoff(polls, longestPermitPoll)) {
			return
		}
	}
}

// lowerPermits counts the permits in one store that have a lower number than the claim's.
func (c *claim) lowerPermits(ctx context.Context, member *Member) (held, waiting int) {
	line, _ := member.Conn.Current().Inspector.Inspect(ctx, c.request.Name) // the claim's next request meets any outage
	turn.MarkHolders(line)                                                  // a store may show a hold only once its claim has asked again
	for _, other := range line {
		lower := 0 < other.Permits && other.Permits < c.request.Permits
		if lower && other.Held {
			held++
		} else if lower {
			waiting++
		}
	}
	return held, waiting
}

// giveWay gives up the first hold after a failure. Otherwise an outage of the
// second store would also stop the processes that use only the first.
func (c *claim) giveWay(ctx context.Context, cause error) (driver.Status, error) {
	c.restart.Store(true)
	_ = c.startAgain(ctx) // the next Try finishes it
	return driver.Status{}, cause
}

// startAgain withdraws both parts if restart is set. A place in the second queue could otherwise be granted out of order.
func (c *claim) startAgain(ctx context.Context) error {
	if !c.restart.Swap(false) {
		return nil
	}
	c.first = driver.Status{}
	err := c.withdraw(ctx).failure(c.driver)
	if err != nil {
		c.restart.Store(true)
	}
	return err
}
