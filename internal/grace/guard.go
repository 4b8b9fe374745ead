// Package grace keeps a store that may have lost holds from granting until their holders have been told.
//
// Each prefix has a marker in the store, with the store's epoch, the TTLs in use, and the time
// before which nothing is granted. A Locker that finds the marker gone, older, or from another
// epoch writes a grace period into it, for everyone. A Locker that finds none and has never seen
// one cannot tell a new store from an emptied one, so it leaves running Lockers time to object.
//
// The reply to each grant shows the marker and the epoch. The grant is used only if they
// are what the Locker knew. Otherwise the Locker looks at the marker first.
package grace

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
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/lazy"
	"github.com/distlock/distlock/internal/tasks"
)

const (
	// objectionWindow is how long a new marker delays grants. A Locker with holds looks twice in that time.
	objectionWindow = 1800 * time.Millisecond
	lookInterval    = 700 * time.Millisecond
	// A shorter hold needs no look, because its grant and its release show as much.
	shortHold = 300 * time.Millisecond
	// A TTL counts until Close. One above longTTL counts only while its Locker is in use, so that it does not lengthen every grace period.
	longTTL = time.Minute
	// A use is recorded for the TTL and a slack, which is the TTL again within these bounds.
	minSlack, maxSlack = 4 * time.Second, time.Minute
	maxUses            = 8
	// headroom allows for sequences ahead of the clock that only other Lockers have seen.
	headroom = 1 << 24
	// openingTimeout keeps one shard that hangs from using up the time of Open.
	openingTimeout = 2 * time.Second
	// withdrawalTimeout leaves Close time for the rest of its work during an outage.
	withdrawalTimeout = 150 * time.Millisecond
)

// Settings holds what a test can tell a Guard.
type Settings struct{ knownNew bool }

// KnownNew is for distlock.WithSetting. It says that a test's prefix is new, so Open need not wait for objections.
func KnownNew(settings *Settings) { settings.knownNew = true }

// A Guard is a driver that adds the grace period to another.
type Guard struct {
	driver.Driver
	markers            driver.Markers
	tokens             driver.Tokens
	config             driver.Config
	peers              *Peers
	owner              string
	ttl, slack, window time.Duration

	life   context.Context
	end    context.CancelFunc
	tasks  tasks.Group
	shards sync.Map // name to *shard
	// These are the highest that replies have shown.
	position, sequence atomic.Int64

	mu        sync.Mutex // guards the fields below
	busy      int        // claims that hold, or whose Try is running
	holds     int
	heldSince time.Time // since when there have been holds
	timer     *time.Timer
	watching  bool // the timer is set for the next look, and not for the withdrawal of the use
}

// Protect returns store with a Guard around its driver, if it needs one. After an error it has closed store.
// peers is nil except for a server of a quorum.
func Protect(ctx context.Context, store *lazy.Store, config driver.Config, peers *Peers) (*lazy.Store, error) {
	if store.Markers == nil || config.NoGracePeriod {
		return store, nil
	}
	g := &Guard{Driver: store.Driver, markers: store.Markers, tokens: store.Tokens, config: config, ttl: max(store.TTL, config.TTL)}
	g.owner, g.slack = format.NewClaimID()[:12], min(max(g.ttl, minSlack), maxSlack)
	var settings Settings
	driver.Apply(config, &settings)
	if !settings.knownNew {
		g.window, g.peers = objectionWindow, peers
	}
	g.life, g.end = context.WithCancel(context.Background())
	if checker, ok := store.Driver.(Checker); ok {
		checker.CheckWith(g.check)
	}
	guarded := &lazy.Store{Driver: g, Info: store.Info}
	guarded.Markers = nil
	if store.Tokens != nil {
		guarded.Tokens = tokens{store.Tokens, g}
	}
	if config.InspectOnly {
		return guarded, nil
	}
	if err := g.open(ctx); err != nil {
		_ = g.Close(ctx) // the first error says more
		return nil, err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.restLocked()
	return guarded, nil
}

// Unwrap returns the driver inside a Guard, or any other driver as it is.
func Unwrap(d driver.Driver) driver.Driver {
	if g, guarded := d.(*Guard); guarded {
		return g.Driver
	}
	return d
}

// open fails only on a refusal. What an outage prevents is done before the first grant.
func (g *Guard) open(ctx context.Context) error {
	err := g.onEachShard(ctx, func(s *shard) error {
		look := func() error {
			bounded, cancel := context.WithTimeout(ctx, openingTimeout)
			defer cancel()
			return s.look(bounded, recordUse)
		}
		if err := look(); err != nil {
			return err
		}
		if floor := s.known.Load().floor; g.tokens != nil && s.known.Load().evidence.Now.IsZero() {
			if _, err := g.tokens.Raise(ctx, floor); err != nil {
				return err
			}
		}
		if s.known.Load().awaitObjections(ctx) {
			return look()
		}
		return nil
	})
	if err != nil && !isOutage(err) {
		return fmt.Errorf("%w; the grace period needs this, and lock_delay=0s does without it", err)
	}
	return ctx.Err()
}

func isOutage(err error) bool {
	return errors.Is(err, driver.ErrUnavailable) || failure.IsContextError(err)
}

// onEachShard returns a refusal in preference to an outage.
func (g *Guard) onEachShard(ctx context.Context, call func(*shard) error) error {
	names, err := g.markers.Shards(ctx)
	failures := make([]error, len(names))
	var calls sync.WaitGroup
	for i, name := range names {
		calls.Go(func() { failures[i] = call(g.shard(name)) })
	}
	calls.Wait()
	for _, failed := range failures {
		if failed != nil && (err == nil || isOutage(err)) {
			err = failed
		}
	}
	return err
}

func (g *Guard) shard(name string) *shard {
	found, known := g.shards.Load(name)
	if !known {
		s := &shard{guard: g, name: name, turn: tasks.NewMutex()}
		s.known.Store(new(view))
		found, _ = g.shards.LoadOrStore(name, s)
	}
	return found.(*shard)
}

func (g *Guard) continues(earlier, later string) bool {
	return earlier == later || g.markers.Continues(earlier, later)
}

// length returns how long a grace period must be, by what m says of that time. The marker may
// be a backup's, whose uses have all ended, so this Locker's own TTL stands in for them.
func (g *Guard) length(m marker, at int64) int64 {
	return max(m.longest(at), milliseconds(max(min(g.ttl, longTTL), g.config.LockDelay)))
}

// highestSequence returns a floor for the sequences after a loss at that time.
func (g *Guard) highestSequence(at int64) int64 {
	highest := g.sequence.Load()
	if highest > at*1000 {
		return highest + headroom
	}
	return highest
}

// Renew implements [driver.Driver].
func (g *Guard) Renew(ctx context.Context, claims []driver.Claim) []driver.Renewal {
	stored := make([]driver.Claim, len(claims))
	for i, c := range claims {
		stored[i] = *c.(*claim).stored.Load()
	}
	renewals := g.Driver.Renew(ctx, stored)
	if slices.ContainsFunc(renewals, func(r driver.Renewal) bool { return errors.Is(r.Err, driver.ErrLost) }) {
		g.lookInBackground(keepUse)
	}
	return renewals
}

// Close implements [driver.Driver].
func (g *Guard) Close(ctx context.Context) error {
	g.end()
	g.mu.Lock()
	if g.timer != nil {
		g.timer.Stop()
	}
	g.mu.Unlock()
	bounded, cancel := context.WithTimeout(ctx, withdrawalTimeout)
	defer cancel()
	g.withdrawUse(bounded)
	err := g.Driver.Close(ctx)
	g.tasks.Close(ctx)
	return err
}

// tokens gives the driver its own claims, and remembers what it was raised to.
type tokens struct {
	driver.Tokens
	guard *Guard
}

func (t tokens) Raise(ctx context.Context, above int64) (int64, error) {
	highest, err := t.Tokens.Raise(ctx, above)
	if err == nil {
		raise(&t.guard.sequence, above)
	}
	return highest, err
}

func (t tokens) RaiseName(ctx context.Context, held driver.Claim, above int64) error {
	err := t.Tokens.RaiseName(ctx, *held.(*claim).stored.Load(), above)
	if err == nil {
		raise(&t.guard.sequence, above)
	}
	return err
}
