// Package pglock keeps locks in Postgres, as rows that expire, together with advisory locks or row locks.
//
// Importing it registers the schemes postgres and postgresql. See docs/postgres.md.
package pglock

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"strconv"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/dialer"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/leases"
	"github.com/distlock/distlock/internal/sqlstore"
	"github.com/distlock/distlock/internal/tasks"
)

// New returns a Locker that makes its own connections from pool's configuration,
// with its BeforeConnect and AfterConnect. It takes none out of pool, so a
// holder never starves its own transactions.
func New(ctx context.Context, pool *pgxpool.Pool, options ...distlock.Option) (*distlock.Locker, error) {
	return distlock.New(ctx, func(config driver.Config) (*driver.Connector, error) {
		if pool == nil {
			return nil, errors.New("the Postgres pool is nil")
		}
		return newConnector(pool.Config(), defaults, config)
	}, options...)
}

// A store is the [sqlstore.Server] of one Locker.
type store struct {
	settings
	config     driver.Config
	poolConfig *pgxpool.Config
	// listener ends the ids of the Locker's entries, and the name of its own channel.
	listener string

	conns   *dialer.Set
	pool    *pgxpool.Pool // runs everything but companion locks
	commits commitWatch

	turn          tasks.Mutex  // held by one of the requests that use the pool
	waitedForTurn atomic.Int64 // in nanoseconds, since the pool was last full

	ceiling       atomic.Pointer[checkedCeiling] // the latest, or nil once it is out of date
	currentServer atomic.Int64                   // the start of the server that the latest connection reached, or 0
	highest       atomic.Int64                   // the highest number that has become a token
	leasesTable   atomic.Uint32                  // the OID of distlock_leases
	multiplexed   atomic.Int32                   // the mark of the latest multiplexed connection, or 0
}

func newConnector(poolConfig *pgxpool.Config, chosen settings, config driver.Config) (*driver.Connector, error) {
	if err := chosen.apply(config); err != nil {
		return nil, err
	}
	return &driver.Connector{Guarantees: chosen.Guarantees(), Connect: func(ctx context.Context) (driver.Driver, error) {
		return connect(ctx, poolConfig.Copy(), chosen, config)
	}}, nil
}

// connect takes ownership of poolConfig, and changes it.
func connect(ctx context.Context, poolConfig *pgxpool.Config, chosen settings, config driver.Config) (driver.Driver, error) {
	s := &store{
		settings: chosen, config: config, poolConfig: poolConfig, listener: format.NewClaimID()[:12],
		conns: dialer.New(poolConfig.ConnConfig.DialFunc), commits: commitWatch{probing: tasks.NewMutex()}, turn: tasks.NewMutex(),
	}
	s.pinConfig(poolConfig.ConnConfig)
	if err := s.openPool(); err != nil {
		return nil, err
	}
	options, err := s.start(ctx)
	if err != nil {
		_ = s.Close(ctx)
		return nil, err
	}
	return sqlstore.New(ctx, s, int(s.pool.Config().MaxConns), s.Settings, config, options)
}

// start proves that the server can keep locks.
func (s *store) start(ctx context.Context) (options leases.Options, err error) {
	if s.keys != nil { // several names may then be one lock
		options.Alias = func(name string) (string, error) { return s.Key(driver.Request{Name: name}) }
	}
	var pooled bool
	err = s.use(ctx, !s.config.InspectOnly, func(conn *pgx.Conn) error { pooled = serverOf(conn).pooled; return nil })
	if !pooled && s.RecordConns() > poolSize { // through a pooler, LISTEN succeeds and hears nothing
		options.Listen, options.IDSuffix = s.listen, "."+s.listener
	}
	if s.pool.Config().MaxConns > 1 { // renewals must not wait for a vacuum
		options.Vacuum = s.vacuum
	}
	// A transaction pooler would give the second connection the first one's backend, which Connect refuses.
	for opened := 0; err == nil && pooled && s.advisory() && opened < 2; opened++ {
		var conn sqlstore.Conn
		if conn, err = s.Connect(ctx, false); err == nil {
			defer conn.Close()
		}
	}
	return options, err
}

func (s *store) Close(context.Context) error {
	s.conns.Close()
	s.pool.Close()
	return nil
}

// Key is a stored format: docs/formats.md has it in SQL.
func (s *store) Key(request driver.Request) (_ string, err error) {
	var key int64
	switch {
	case request.Once, s.keys == nil && s.config.Prefix != "":
		key = s.hashedKey(request.Name, request.Once)
	case s.keys != nil:
		key, err = s.keys(request.Name)
	default:
		if key, err = strconv.ParseInt(request.Name, 10, 64); err != nil || strconv.FormatInt(key, 10) != request.Name {
			err = errors.New("with an empty prefix, a Postgres lock's name is its key: give a plain 64-bit number, or use pglock.WithKeys")
		}
	}
	if err != nil {
		return "", fmt.Errorf("%w: %w", driver.ErrInvalidName, err)
	}
	return strconv.FormatInt(key, 10), nil
}

// hashedKey takes other bytes of the hash for a result's lock, so that is unrelated to the lock of the same name.
func (s *store) hashedKey(name string, once bool) int64 {
	sum := sha256.Sum256([]byte(s.config.Prefix + ":" + name))
	if once {
		return int64(binary.BigEndian.Uint64(sum[8:]))
	}
	return int64(binary.BigEndian.Uint64(sum[:]))
}
