// Package joint holds one lease on several stores. A move needs both of its stores, and
// takes them in turn. A quorum needs a majority of its servers, and asks them all at once.
//
// The sequence of a hold is the greatest that any store gave it. Before it is handed out, the
// other stores are raised to it while they are held, so that whoever holds next gets a greater one.
package joint

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/lazy"
	"github.com/distlock/distlock/internal/tasks"
)

const (
	// The stores are levelled every levelInterval, or less often if that would take more than one part in levelRest of the time.
	levelInterval = 10 * time.Second
	levelRest     = 100
	levelTimeout  = time.Minute
)

// A Member is one of the stores.
type Member struct {
	// Name says in errors which store is meant.
	Name string
	Conn *lazy.Conn

	inFlight, unreleased atomic.Int32
}

// A Driver serves one Locker from several stores.
type Driver struct {
	members []*Member
	need    int // how many members must agree
	config  driver.Config
	info    driver.Info

	// findOrder is set for a move. It reports whether the second member is taken first.
	findOrder func(context.Context) (reversed bool, err error)
	reversed  atomic.Bool

	life  context.Context
	end   context.CancelFunc
	tasks tasks.Group
}

// NewMove returns a driver that holds on both members, which the caller closes afterwards. findOrder
// must give the same order in every process, however that process lists the members.
func NewMove(ctx context.Context, from, to *Member, config driver.Config, findOrder func(context.Context) (reversed bool, err error)) (driver.Driver, error) {
	d := &Driver{members: []*Member{from, to}, need: 2, config: config, findOrder: findOrder}
	return d, d.start(ctx)
}

// NewQuorum returns a driver that holds on a majority of members, and closes them. Their claims must allow Try after a grant.
func NewQuorum(ctx context.Context, members []*Member, config driver.Config) (driver.Driver, error) {
	d := &Driver{members: members, need: len(members)/2 + 1, config: config}
	return d, d.start(ctx)
}

func (d *Driver) isMove() bool { return d.findOrder != nil }

func (d *Driver) start(ctx context.Context) (err error) {
	d.life, d.end = context.WithCancel(context.Background())
	defer func() {
		if err != nil {
			_ = d.Close(ctx)
		}
	}()
	stores := askStores(WithEveryServer(ctx), d, nil, func(_ context.Context, store *lazy.Store, _ int) (*lazy.Store, error) { return store, nil })
	d.info = driver.Info{Results: d, Inspector: d, Tokens: d}
	var kept []driver.Guarantees
	for i, found := range stores {
		switch store := found.value; {
		case found.err != nil && !errors.Is(found.err, driver.ErrUnavailable):
			return found.err
		case found.err != nil:
		case store.Tokens == nil:
			return fmt.Errorf("%s: %w", d.members[i].Name, failure.Unsupported("tokens that can be raised"))
		default:
			kept = append(kept, store.Guarantees)
			d.info.TTL, d.info.MaxSequence = least(d.info.TTL, store.TTL), least(d.info.MaxSequence, store.MaxSequence)
			d.info.MaxInFlight = max(d.info.MaxInFlight, store.MaxInFlight)
		}
	}
	if err := stores.failure(d); err != nil {
		return err
	}
	if d.info.Guarantees = KeptByAll(kept...); !d.isMove() {
		d.info.Guarantees = KeptByQuorum(d.info.Guarantees)
	}
	if !d.info.Guarantees.Inspection {
		d.info.Inspector = nil
	}
	if d.config.InspectOnly {
		return nil
	}
	if err := d.level(ctx); err != nil {
		return err
	}
	d.tasks.Go(d.keepLevel)
	return nil
}

// KeptByAll returns the guarantees that every store keeps.
func KeptByAll(stores ...driver.Guarantees) driver.Guarantees {
	all := stores[0]
	for _, g := range stores[1:] {
		all = driver.Guarantees{
			AcrossProcesses: all.AcrossProcesses && g.AcrossProcesses, AcrossMachines: all.AcrossMachines && g.AcrossMachines,
			Expiry: all.Expiry && g.Expiry, Fencing: all.Fencing && g.Fencing, Fair: all.Fair && g.Fair, Quiet: all.Quiet && g.Quiet,
			SurvivesReconnect: all.SurvivesReconnect && g.SurvivesReconnect, Readers: all.Readers && g.Readers,
			Permits: all.Permits && g.Permits, Inspection: all.Inspection && g.Inspection, ResultBytes: min(all.ResultBytes, g.ResultBytes),
		}
	}
	return all
}

// KeptByQuorum returns what a quorum of such servers keeps. Their queues can differ in order, and three majorities can share two permits.
func KeptByQuorum(server driver.Guarantees) driver.Guarantees {
	server.Fair, server.Permits = false, false
	return server
}

// least returns the lesser of two limits, where 0 means that there is none.
func least[T time.Duration | int64](a, b T) T {
	if a == 0 || b == 0 {
		return max(a, b)
	}
	return min(a, b)
}

// Info implements [driver.Driver].
func (d *Driver) Info() driver.Info { return d.info }

// Close implements [driver.Driver].
func (d *Driver) Close(ctx context.Context) error {
	// A release is reported at a majority, so the rest of it may still be on its way.
	for limit := time.Now().Add(2 * grace); time.Now().Before(limit); time.Sleep(time.Millisecond) {
		if !slices.ContainsFunc(d.members, func(m *Member) bool { return m.inFlight.Load() > 0 }) {
			break
		}
	}
	d.end()
	failures := make([]error, len(d.members))
	var closing sync.WaitGroup
	for i, member := range d.members {
		if !d.isMove() {
			closing.Go(func() { failures[i] = member.Conn.Close(ctx) })
		}
	}
	closing.Wait()
	d.tasks.Close(ctx)
	return errors.Join(failures...)
}
