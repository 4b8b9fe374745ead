// Package joint holds one lease on several stores. A move needs both of its stores, and
// takes them in turn. A quorum needs a majority of its servers, and asks them all at once.
//
// The sequence of a hold is the greatest that any store gave it. Before it is handed out, the
// other stores are raised to it while they are held, so that whoever holds next gets a greater one.
package joint

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/lazy"
	"github.com/distlock/distlock/internal/tasks"
)

// A Member is one of the stores.
type Member struct {
	// Name says in errors which store is meant.
	Name string
	Conn *lazy.Conn

	inFlight, unreleased atomic.Int32
}

// A policy is what a move and a quorum do differently, apart from how many members they need.
type policy interface {
	// try is the claim's Try.
	try(ctx context.Context, c *claim, wait bool) (driver.Status, error)
	// refresh runs before each levelling.
	refresh(ctx context.Context) error
	// holds judges a claim that some members show, and that holds on some of those. silent members did not answer.
	holds(shown, holding, silent int) bool
	// close closes the members if they belong to the driver.
	close(ctx context.Context) error
}

// A Driver serves one Locker from several stores.
type Driver struct {
	policy  policy
	members []*Member
	// need members must agree, and the spare ones may fail.
	need, spare int
	config      driver.Config
	info        driver.Info

	life  context.Context
	end   context.CancelFunc
	tasks tasks.Group
}

func start(ctx context.Context, p policy, members []*Member, need int, config driver.Config) (_ *Driver, err error) {
	d := &Driver{policy: p, members: members, need: need, spare: len(members) - need, config: config}
	d.life, d.end = context.WithCancel(context.Background())
	defer func() {
		if err != nil {
			_ = d.Close(ctx)
		}
	}()
	if err := d.connect(ctx); err != nil {
		return nil, err
	}
	if !config.InspectOnly {
		if err := d.level(ctx); err != nil {
			return nil, err
		}
		d.tasks.Go(d.keepLevel)
	}
	return d, nil
}

// connect finds out what the members have in common.
func (d *Driver) connect(ctx context.Context) error {
	stores := ask(ctx, d, d.thorough(d.life), nil, func(ctx context.Context, i int) (*lazy.Store, error) {
		return d.members[i].Conn.Get(ctx)
	})
	d.info = driver.Info{Results: d, Tokens: d}
	var kept []driver.Guarantees
	for i, found := range stores {
		switch store := found.value; {
		case found.err != nil && !errors.Is(found.err, driver.ErrUnavailable):
			return found.err
		case found.err != nil:
		case store.Tokens == nil:
			return d.members[i].explain(failure.Unsupported("tokens that can be raised"))
		default:
			kept = append(kept, store.Guarantees)
			d.info.TTL = least(d.info.TTL, store.TTL)
			d.info.MaxSequence = least(d.info.MaxSequence, store.MaxSequence)
			d.info.MaxInFlight = max(d.info.MaxInFlight, store.MaxInFlight)
		}
	}
	if err := stores.failure(d); err != nil {
		return err
	}
	d.info.Guarantees = KeptByAll(kept...)
	if d.info.Guarantees.Inspection {
		d.info.Inspector = d
	}
	return nil
}

// KeptByAll returns the guarantees that every store keeps.
func KeptByAll(stores ...driver.Guarantees) driver.Guarantees {
	all := stores[0]
	for _, g := range stores[1:] {
		all = driver.Guarantees{
			AcrossProcesses: all.AcrossProcesses && g.AcrossProcesses, AcrossMachines: all.AcrossMachines && g.AcrossMachines,
			Expiry: all.Expiry && g.Expiry, Fencing: all.Fencing && g.Fencing,
			Fair: all.Fair && g.Fair, Quiet: all.Quiet && g.Quiet,
			SurvivesReconnect: all.SurvivesReconnect && g.SurvivesReconnect,
			Readers:           all.Readers && g.Readers, Permits: all.Permits && g.Permits,
			Inspection: all.Inspection && g.Inspection, ResultBytes: min(all.ResultBytes, g.ResultBytes),
		}
	}
	return all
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
	for limit := time.Now().Add(2 * linger); time.Now().Before(limit); time.Sleep(time.Millisecond) {
		if !slices.ContainsFunc(d.members, func(m *Member) bool { return m.inFlight.Load() > 0 }) {
			break
		}
	}
	d.end()
	defer d.tasks.Close(ctx)
	return d.policy.close(ctx)
}
