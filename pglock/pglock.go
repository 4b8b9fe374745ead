// Package pglock keeps locks in Postgres, as advisory locks, row locks or rows that expire.
//
// Importing it registers the schemes postgres and postgresql. See docs/postgres.md.
package pglock

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/driverkit/dialer"
	"github.com/distlock/distlock/internal/driverkit/lazy"
	"github.com/distlock/distlock/internal/driverkit/leasemode"
	"github.com/distlock/distlock/internal/driverkit/ownermeta"
	"github.com/distlock/distlock/internal/driverkit/quota"
	"github.com/distlock/distlock/internal/driverkit/result"
	"github.com/distlock/distlock/internal/driverkit/sqlpool"
	"github.com/distlock/distlock/internal/driverkit/tasks"
)

// New returns a Locker that makes its own connections from pool's configuration,
// with its BeforeConnect and AfterConnect. It takes none out of pool, so a
// holder never starves its own transactions.
func New(ctx context.Context, pool *pgxpool.Pool, options ...distlock.Option) (*distlock.Locker, error) {
	return distlock.New(ctx, func(ctx context.Context, config driver.Config) (driver.Driver, error) {
		if pool == nil {
			return nil, errors.New("the Postgres pool is nil")
		}
		return connect(ctx, pool.Config(), defaults, config)
	}, options...)
}

type store struct {
	settings
	*sqlpool.Raiser
	config     driver.Config
	poolConfig *pgxpool.Config

	life  context.Context
	end   context.CancelFunc
	conns *dialer.Set
	tasks tasks.Group

	locks     quota.Quota // advisory locks, held or awaited
	dedicated *sqlpool.Pool[*connection]
	auxiliary func() (*pgxpool.Pool, error) // makes the pool on its first call
	trimmer   sqlpool.Trimmer
	metadata  metadataWriter
	commits   commitWatch

	currentServer atomic.Int64 // the start of the server that the latest connection reached, or 0
	highest       atomic.Int64 // the highest number that has become a token

	mu          sync.Mutex // guards multiplexed
	multiplexed *multiplexedConn
}

// connect takes ownership of poolConfig, and changes it.
func connect(ctx context.Context, poolConfig *pgxpool.Config, chosen settings, config driver.Config) (driver.Driver, error) {
	if err := chosen.apply(config); err != nil {
		return nil, err
	}
	if config.Offline && chosen.leases {
		return lazy.Offline(leasemode.Guarantees), nil
	} else if config.Offline {
		return lazy.Offline(guarantees), nil
	}
	client := poolConfig.ConnConfig
	s := &store{settings: chosen, config: config, poolConfig: poolConfig, conns: dialer.New(client.DialFunc)}
	s.life, s.end = context.WithCancel(context.Background())
	s.metadata.store, s.metadata.writer, s.metadata.wake = s, ownermeta.NewWriter(config.Owner), make(chan struct{}, 1)
	s.locks.Limit, s.Raiser = s.maxLocks, sqlpool.NewRaiser(&s.tasks, s.raise)
	s.dedicated = sqlpool.New(s.maxConns, !s.rowLocks, func() *connection { return s.newConnection(forOneClaim) })
	s.commits.probing = make(chan struct{}, 1)
	s.auxiliary, s.trimmer.Trim = sync.OnceValues(s.openAuxiliary), s.trimAuxiliary
	if s.pinConfig(client); s.leases {
		return s.startLeases(ctx)
	}
	if err := s.start(ctx); err != nil {
		_ = s.Close(ctx)
		return nil, err
	}
	return s, nil
}

// start proves that the server can keep locks, and keeps the connection for the first lock.
func (s *store) start(ctx context.Context) error {
	use := forMultiplexing
	if s.rowLocks {
		use = forOneClaim
	}
	first := s.startConnection(use, true)
	if err := first.await(ctx); err != nil && !errors.Is(err, errPostponed) {
		return err
	}
	if s.rowLocks {
		s.dedicated.Put(first)
		return nil
	}
	s.multiplexed = newMultiplexed(first)
	if !first.server.pooled || first.Err() != nil {
		return nil
	}
	// A transaction pooler would give a second connection the first one's backend, which backendGuard refuses.
	second := s.dedicated.Borrow()
	defer s.dedicated.Put(second)
	return second.await(ctx)
}

var guarantees = driver.Guarantees{
	AcrossProcesses: true, AcrossMachines: true, Expiry: true, Fencing: true, Fair: true, Quiet: true,
	Readers: true, Permits: true, Inspection: true, ResultBytes: result.Large,
}

func (s *store) Info() driver.Info {
	return driver.Info{TTL: s.config.TTL, Results: s, Inspector: s, Tokens: s, Guarantees: guarantees}
}

func (s *store) NewClaim(request driver.Request) (driver.Claim, error) {
	keyOf := s.key
	if request.Once {
		keyOf = s.onceKey
	}
	key, err := keyOf(request.Name)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", driver.ErrInvalidName, err)
	}
	if request.Permits > 0 && s.dedicated.Limit == 0 {
		return nil, errors.New("a permit needs a dedicated connection, and max_conns=1 leaves none: raise it")
	}
	c := &claim{
		store: s, name: request.Name, once: request.Once, key: key, mark: markOf(request.ID),
		mode: request.Mode, gated: request.Permits > 0, listener: request.Listener,
		wait: sqlpool.Wait{Lead: request.Lead, Listener: request.Listener},
	}
	c.metadata.row = metadataRow{ID: request.ID, Key: key, Note: s.metadata.writer.For(request)}
	if !request.Once {
		c.metadata.row.name = request.Name
	}
	return c, nil
}

// currentMultiplexed returns the multiplexed connection, and first replaces it if it can take no new claims.
func (s *store) currentMultiplexed() *multiplexedConn {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.multiplexed.draining.Load() || s.multiplexed.Err() != nil || s.multiplexed.stalled() {
		s.multiplexed = newMultiplexed(s.newConnection(forMultiplexing))
	}
	return s.multiplexed
}

// Renew sends one ping on each connection: a lock lasts as long as its connection does.
func (s *store) Renew(ctx context.Context, claims []driver.Claim) []driver.Renewal {
	for _, held := range claims {
		held.(*claim).warnOfLongHold()
	}
	if slices.ContainsFunc(claims, func(held driver.Claim) bool { return held.(*claim).once }) {
		s.tasks.Go(s.keepAuxiliary)
	}
	connOf := func(held driver.Claim) *connection { return held.(*claim).heldOn.Load() }
	return sqlpool.Renew(claims, connOf, func(on *connection) func() driver.Renewal {
		answer := on.ping()
		on.listen()
		return func() driver.Renewal {
			if err := wait(ctx, answer.done); err != nil {
				return driver.Renewal{Err: err}
			}
			if answer.err != nil {
				on.Close(answer.err) // an error has ended its transaction
				return driver.Renewal{Err: driver.ErrLost}
			}
			return driver.Renewal{Expires: answer.sent.Add(s.config.TTL)}
		}
	})
}

func (s *store) Close(ctx context.Context) error {
	s.metadata.close(ctx)
	s.conns.Close() // before end, so that an interrupted set-up cannot send a cancel request
	s.end()
	s.tasks.Close(ctx)
	s.trimmer.Stop()
	return nil
}

// key is a stored format: docs/formats.md has it in SQL.
func (s *store) key(name string) (int64, error) {
	if s.keys != nil {
		return s.keys(name)
	}
	if s.config.Prefix != "" {
		return s.hashedKey(name, 0), nil
	}
	key, err := strconv.ParseInt(name, 10, 64)
	if err != nil || strconv.FormatInt(key, 10) != name {
		return 0, errors.New("with an empty prefix, a Postgres lock's name is its key: give a plain 64-bit number, or use pglock.WithKeys")
	}
	return key, nil
}

// onceKey takes other bytes of the hash than a name's key does, so a result's lock is unrelated to the lock of that name.
func (s *store) onceKey(key string) (int64, error) { return s.hashedKey(key, 8), nil }

func (s *store) hashedKey(name string, offset int) int64 {
	sum := sha256.Sum256([]byte(s.config.Prefix + ":" + name))
	return int64(binary.BigEndian.Uint64(sum[offset:]))
}

// recordToken raises the highest number that this Locker has handed out.
func (s *store) recordToken(number int64) {
	for highest := s.highest.Load(); number > highest && !s.highest.CompareAndSwap(highest, number); {
		highest = s.highest.Load()
	}
}

func (s *store) newConnection(use purpose) *connection { return s.startConnection(use, false) }

func (s *store) startConnection(use purpose, opening bool) *connection {
	started := &connection{store: s, purpose: use, opening: opening, mark: int64(rand.Int32()), ready: make(chan struct{}), holders: map[*claim]struct{}{}}
	if !s.tasks.Go(started.run) {
		started.err = errClosed
		close(started.ready)
	}
	return started
}
