// Package sqlstore is the driver that Postgres and MySQL share.
//
// In every mode a claim is an entry in a record of package leases, which is the queue, the expiry
// and the token. Except in lease mode, the holder also takes a companion lock: one of the server's
// own locks, which keeps plain SQL out. A companion lasts only as long as its connection. When it
// is lost the lease ends, and the entry keeps other Lockers out while the holder stops.
package sqlstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"iter"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/leases"
	"github.com/distlock/distlock/internal/tasks"
)

// SetupTimeout allows for a new connection, and for creating the tables.
const SetupTimeout = 10 * time.Second

// A Server is what differs between the backends. All its errors are classified.
type Server interface {
	leases.Store
	driver.Results
	// EditWhole creates, deletes and renews records, and leaves out those that are not as expected or are locked.
	// The reply has the keys of the rest, with a Sequence. It may fail with [errors.ErrUnsupported].
	EditWhole(ctx context.Context, edits *WholeEdits) (leases.Reply, error)
	// EditsWithCompanions reports whether the multiplexed connection can do that instead, just now.
	EditsWithCompanions() bool
	// These two are those of [driver.Markers].
	Swap(ctx context.Context, shard, old, next string) (driver.Evidence, error)
	Continues(earlier, later string) bool
	// Raise is that method of [driver.Tokens], for a database that has one counter for all names.
	Raise(ctx context.Context, above int64) (highest int64, err error)

	// Key returns the key of a claim's companion lock, or "" if the claim takes none.
	Key(request driver.Request) (string, error)
	// Connect makes a connection for companion locks. It is the multiplexed one, or a dedicated one.
	Connect(ctx context.Context, multiplexed bool) (Conn, error)
	// Foreign returns by key the clients that hold or await these locks, and have no entry.
	// A client's ID says how an operator can end its hold.
	Foreign(ctx context.Context, keys []string) (map[string][]driver.Claimant, error)
}

// Settings has the choices that both backends offer.
type Settings struct {
	Rows, Leases bool // the mode, if it is not the default
	MaxConns     int
	MaxLocks     int // the most companion locks in the default mode
}

// Check refuses settings that contradict each other.
func (s Settings) Check(config driver.Config) error {
	switch {
	case s.MaxConns < 1:
		return fmt.Errorf("WithMaxConns(%d): give 1 or more", s.MaxConns)
	case s.Leases && s.Rows:
		return errors.New("both row mode and lease mode are chosen: keep one")
	case s.Leases && config.Prefix == "":
		return errors.New("an empty prefix is for sharing locks with plain SQL, which lease mode does not exclude: give a prefix, or use another mode")
	}
	return nil
}

// RecordConns is how many connections a Locker may use for everything but companion locks.
func (s Settings) RecordConns() int {
	if s.Leases {
		return min(s.MaxConns, 3)
	}
	return 3
}

// Guarantees is what the mode keeps on any server. It is Quiet only on some.
func (s Settings) Guarantees() driver.Guarantees {
	return driver.Guarantees{
		AcrossProcesses: true, AcrossMachines: true, Expiry: true, Fencing: true, Fair: true, SurvivesReconnect: s.Leases,
		Readers: true, Permits: true, Inspection: true, ResultBytes: format.LargeResult,
	}
}

// A Driver serves one Locker.
type Driver struct {
	Server  Server
	Records *leases.Driver
	// Check, unless it is nil, fails during a grace period.
	Check func(context.Context, driver.Evidence) error

	store    *uncontended
	settings Settings
	config   driver.Config

	life  context.Context
	end   context.CancelFunc
	tasks tasks.Group

	sessions sessionPool
	holders  tasks.Quota
	results  chan struct{} // bounds the requests for results, so that they leave a connection for renewals
	raise    func(context.Context, int64) (int64, error)
	foreign  func(context.Context, string) (map[string][]driver.Claimant, error)
}

// New returns a driver once the server has answered. The server's pool has that many
// connections. The driver closes server, and so does New if it fails.
func New(
	ctx context.Context, server Server, pooled int, settings Settings, config driver.Config, options leases.Options,
) (driver.Driver, error) {
	d := &Driver{Server: server, settings: settings, config: config, results: make(chan struct{}, max(pooled-1, 1))}
	d.store = &uncontended{Server: server, sessions: &d.sessions, seed: maphash.MakeSeed()}
	records, err := leases.New(ctx, d.store, config, options)
	if err != nil {
		return nil, err
	}
	d.Records = records.(*leases.Driver)
	d.life, d.end = context.WithCancel(context.Background())
	d.sessions.driver, d.holders.Limit = d, settings.MaxLocks
	if settings.Rows {
		d.holders.Limit = settings.MaxConns
	}
	d.foreign = tasks.Shared(d.life, &d.tasks, 8*PageSize, config.Timeout, server.Foreign)
	// In a move every grant may raise, and those raises would otherwise take the whole pool.
	d.raise = tasks.Shared(d.life, &d.tasks, 8*PageSize, SetupTimeout, func(ctx context.Context, above []int64) (int64, error) {
		return server.Raise(ctx, slices.Max(above))
	})
	return d, nil
}

// Info implements [driver.Driver].
func (d *Driver) Info() driver.Info {
	guarantees := d.settings.Guarantees()
	guarantees.Quiet = d.Records.Info().Guarantees.Quiet
	return driver.Info{TTL: d.config.TTL, Guarantees: guarantees, Results: d, Tokens: d, Inspector: d, Markers: markers{d.Server}}
}

// MarkerKey is a stored format. It lies outside the keys of package leases, which have a slash there.
func MarkerKey(config driver.Config) string { return format.Escape(config.Prefix) + "#marker" }

type markers struct{ Server }

func (markers) Shards(context.Context) ([]string, error) { return []string{""}, nil }

// CheckWith implements grace.Checker.
func (d *Driver) CheckWith(check func(context.Context, driver.Evidence) error) { d.Check = check }

// Renew renews the entries. Meanwhile it sends one request on each connection that has a companion lock.
func (d *Driver) Renew(ctx context.Context, claims []driver.Claim) []driver.Renewal {
	entries, pings := make([]driver.Claim, len(claims)), make([]*request, len(claims))
	sent := map[*session]*request{}
	for i, c := range claims {
		held := c.(*claim).held.Load()
		entries[i] = held.entry
		if held.session != nil && sent[held.session] == nil {
			sent[held.session] = held.session.submit(&request{})
		}
		pings[i] = sent[held.session]
	}
	renewals := d.Records.Renew(ctx, entries)
	for i, ping := range pings {
		if renewal := &renewals[i]; ping != nil && renewal.Err == nil {
			renewal.Err = ping.await(ctx)
			if renewal.Err == nil {
				renewal.Expires = ping.limit(renewal.Expires)
			}
		}
	}
	return renewals
}

// foreignID starts the ID of a client that has no entry.
const foreignID = "foreign: "

// Inspect adds the clients that have only the companion lock, such as plain SQL.
func (d *Driver) Inspect(ctx context.Context, name string) ([]driver.Claimant, error) {
	key, err := d.Server.Key(driver.Request{Name: name})
	if err != nil {
		return nil, err
	}
	var (
		line       []driver.Claimant
		lineErr    error
		inspecting sync.WaitGroup
	)
	inspecting.Go(func() { line, lineErr = d.Records.Inspect(ctx, name) })
	foreign, err := d.foreign(ctx, key)
	inspecting.Wait()
	for _, client := range foreign[key] {
		client.ID, client.Foreign = foreignID+client.ID, true
		line = append(line, client)
	}
	return line, cmp.Or(lineErr, err)
}

// List implements [driver.Inspector].
func (d *Driver) List(ctx context.Context, prefix string) iter.Seq2[driver.Line, error] {
	return d.Records.List(ctx, prefix)
}

// Break removes the holder's entry. The holder releases its companion lock once it has been told.
func (d *Driver) Break(ctx context.Context, name string, holder driver.Claimant) error {
	if cure, foreign := strings.CutPrefix(holder.ID, foreignID); foreign {
		return fmt.Errorf("%w: this hold ends only with its connection, which may have other locks: %s", errors.ErrUnsupported, cure)
	}
	return d.Records.Break(ctx, name, holder)
}

// Close implements [driver.Driver].
func (d *Driver) Close(ctx context.Context) error {
	d.end()
	d.tasks.Close(ctx)
	return d.Records.Close(ctx)
}
