package leases

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/tasks"
)

// A Driver has one batch of tries and releases in flight. Renewals do not wait behind that
// batch. Claims whose records were in use try again in a second batch, where they delay no others.
type Driver struct {
	store     Store
	config    driver.Config
	options   Options
	root      string // the keys start with it, except for those of aliases
	metadata  format.MetadataWriter
	clock     clock
	batcher   tasks.Batcher[[]*step]
	contended tasks.Batcher[[]*step]
	replan    chan struct{} // tells the poller that a waiter is due sooner

	// readShared lets the watchers of many names share requests, which leaves room for renewals.
	readShared func(ctx context.Context, key string) (map[string]*snapshot, error)

	edits     atomic.Int64 // since the latest vacuum began
	vacuuming atomic.Bool

	life  context.Context
	end   context.CancelFunc
	tasks tasks.Group

	mu           sync.Mutex // guards the fields below, and every claim and step
	claims       map[string]*claim
	subscribed   bool
	subscribedAt time.Time
	polling      bool
}

// New returns a driver that keeps locks in store, once the store has answered.
// The driver closes store, and so does New if it fails.
func New(ctx context.Context, store Store, config driver.Config, options Options) (driver.Driver, error) {
	d := &Driver{
		store: store, config: config, options: options, root: format.Escape(config.Prefix) + "/",
		metadata: format.NewMetadataWriter(config.Owner), clock: clock{tick: options.Tick},
		replan: make(chan struct{}, 1), claims: map[string]*claim{},
	}
	d.life, d.end = context.WithCancel(context.Background())
	send := func(_ context.Context, steps [][]*step) { d.runInBackground(slices.Concat(steps...)) }
	d.batcher = tasks.Batcher[[]*step]{Send: send, Limit: batchLimit, Tasks: &d.tasks}
	// Renewals are in this one too, and cannot wait for a request that hangs.
	d.contended = tasks.Batcher[[]*step]{Send: send, Limit: batchLimit, Tasks: &d.tasks, OvertakeAfter: config.TTL / 6}
	d.readShared = tasks.Shared(d.life, &d.tasks, batchLimit, config.Timeout, d.readByKey)
	if err := d.start(ctx); err != nil {
		_ = d.Close(ctx)
		return nil, err
	}
	return d, nil
}

// start sets the clock from the first page of the first sweep.
func (d *Driver) start(ctx context.Context) error {
	if tick := d.options.Tick; d.config.TTL < 4*tick {
		return fmt.Errorf("this store's clock counts in steps of %v, so a TTL of %v cannot be kept: choose %v or more",
			tick, d.config.TTL, 4*tick)
	}
	locks := !d.config.InspectOnly
	if locks && d.options.Listen != nil {
		subscribing, answered := context.WithTimeout(ctx, d.config.Timeout)
		d.tasks.Go(func() { d.listen(answered) })
		<-subscribing.Done()
	}
	first, err := d.list(ctx, d.root, "")
	if err == nil && locks {
		d.tasks.Go(func() { d.sweep(d.root, first) })
		if d.options.Alias != nil {
			d.tasks.Go(func() { d.sweep(aliasRoot, Reply{}) })
		}
	}
	return err
}

func (d *Driver) runInBackground(steps []*step) {
	ctx, cancel := context.WithTimeout(d.life, d.config.Timeout)
	defer cancel()
	d.run(ctx, steps)
}

// Guarantees is what a Driver keeps on any store. It is Quiet only with Options.Listen.
var Guarantees = driver.Guarantees{
	AcrossProcesses: true, AcrossMachines: true, Expiry: true, Fencing: true, Fair: true,
	SurvivesReconnect: true, Readers: true, Permits: true, Inspection: true,
}

// Info implements [driver.Driver].
func (d *Driver) Info() driver.Info {
	info := driver.Info{TTL: d.config.TTL, Inspector: d, Guarantees: Guarantees}
	info.Guarantees.Quiet = d.options.Listen != nil
	return info
}

const aliasRoot = "/lock/"

// Key returns the key of a lock's record. It is a stored format.
func (d *Driver) Key(name string, once bool) (string, error) {
	switch {
	case once:
		return d.root + "once/" + name, nil
	case d.options.Alias != nil:
		alias, err := d.options.Alias(name)
		return aliasRoot + alias, err
	}
	return d.root + "lock/" + name, nil
}

// NewClaim implements [driver.Driver].
func (d *Driver) NewClaim(request driver.Request) (driver.Claim, error) {
	key, err := d.Key(request.Name, request.Once)
	if err != nil {
		return nil, err
	}
	c := d.newClaim(key, request.ID+d.options.IDSuffix)
	if excess := len(c.key) - d.options.MaxKey; d.options.MaxKey > 0 && excess > 0 {
		return nil, fmt.Errorf("%w: together with the prefix, it is %d bytes too long for this server's keys: shorten either",
			driver.ErrInvalidName, excess)
	}
	c.mode, c.metadata, c.listener = request.Mode, d.metadata.For(request), request.Listener
	if d.options.Alias != nil {
		c.metadata = strings.TrimSuffix(c.metadata, "}") + nameField + format.Escape(request.Name) + `"}`
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.claims[c.id] = c
	return c, nil
}

// unseen stands for a record of which nothing is known.
var unseen = new(snapshot)

func (d *Driver) newClaim(key, id string) *claim {
	return &claim{driver: d, key: key, id: id, seen: unseen, woken: make(chan struct{}, 1)}
}

// Renew implements [driver.Driver].
func (d *Driver) Renew(ctx context.Context, claims []driver.Claim) []driver.Renewal {
	steps := make([]*step, len(claims))
	for i, c := range claims {
		steps[i] = &step{claim: c.(*claim), action: renew}
	}
	d.run(ctx, steps)

	d.mu.Lock()
	undone := undoneLocked(steps)
	d.mu.Unlock()
	if 0 < len(undone) && len(undone) < len(steps) { // a record that stays in use must not keep back the others' answers
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, d.config.TTL/8)
		defer cancel()
	}
	d.submit(ctx, undone...)

	renewals := make([]driver.Renewal, len(steps))
	for i, s := range steps {
		renewals[i] = driver.Renewal{Expires: s.status.Expires, Err: s.err}
	}
	return renewals
}

// Close implements [driver.Driver].
func (d *Driver) Close(ctx context.Context) error {
	d.end()
	err := d.store.Close(ctx)
	d.tasks.Close(ctx)
	return err
}
