package mysqllock

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/go-sql-driver/mysql"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/driverkit/dialer"
	"github.com/distlock/distlock/internal/driverkit/inspectonly"
	"github.com/distlock/distlock/internal/driverkit/lazy"
	"github.com/distlock/distlock/internal/driverkit/leasemode"
	"github.com/distlock/distlock/internal/driverkit/ownermeta"
	"github.com/distlock/distlock/internal/driverkit/result"
	"github.com/distlock/distlock/internal/driverkit/sqlpool"
	"github.com/distlock/distlock/internal/driverkit/tasks"
)

// A store is the driver of one Locker. It has three kinds of connection. The
// multiplexed connection holds all uncontended named locks. A dedicated
// connection serves one claim that waits or locks a row. The auxiliary pool
// runs the statements that hold no lock.
type store struct {
	settings
	*sqlpool.Raiser
	config   driver.Config
	metadata ownermeta.Writer
	// idleTimeout is the TTL, rounded up to the server's whole seconds.
	idleTimeout    time.Duration
	connectTimeout time.Duration
	// database is the database's name as it goes into keys.
	database string

	life    context.Context
	end     context.CancelFunc
	sockets *dialer.Set
	tasks   tasks.Group

	preflight preflight
	cleaner   cleaner
	aux       auxPool
	lockDB    *sql.DB // opens each lockConn, and keeps no idle connections
	dedicated *sqlpool.Pool[*lockConn]

	mu          sync.Mutex // guards the fields below
	multiplexed *lockConn
	sequence    int64 // the highest that this Locker has drawn
}

// newStore takes ownership of client.
func newStore(ctx context.Context, client *mysql.Config, chosen settings, config driver.Config) (driver.Driver, error) {
	if err := chosen.apply(config); err != nil {
		return nil, err
	}
	if client.DBName == "" {
		return nil, errors.New("no database is named, and the tokens need a table: write the URL like mysql://USER:PASSWORD@HOST/DATABASE")
	}
	if config.Offline {
		if _, err := mysql.NewConnector(client); err != nil {
			return nil, err
		} else if chosen.leases {
			return lazy.Offline(leasemode.Guarantees), nil
		}
		return lazy.Offline(guarantees), nil
	}
	s := &store{settings: chosen, config: config, metadata: ownermeta.NewWriter(config.Owner), idleTimeout: (config.TTL + time.Second - 1).Truncate(time.Second)}
	s.preflight = preflight{logger: config.Logger, database: client.DBName, connections: s.maxConns + auxConns}
	s.cleaner.store, s.aux.schema, s.Raiser = s, schemaSQL, sqlpool.NewRaiser(&s.tasks, s.raise)
	if s.leases {
		s.preflight.connections = min(s.maxConns, leasemode.Conns)
	}
	s.dedicated = sqlpool.New(s.maxConns, !s.rowLocks, func() *lockConn { return newLockConn(s) })
	if err := s.makePools(client); err != nil {
		return nil, err
	}
	s.life, s.end = context.WithCancel(context.Background())
	if err := s.start(ctx); err != nil {
		_ = s.Close(ctx)
		return nil, err
	}
	if s.leases {
		return s.startLeases(ctx)
	}
	return s, nil
}

func (s *store) makePools(client *mysql.Config) error {
	dial := s.config.Dial
	if client.DialFunc != nil {
		dial = client.DialFunc
	}
	s.sockets = dialer.New(func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		if err != nil {
			return nil, dialer.Failure(err) // the user's dialer may fail with an error of any type
		}
		return conn, nil
	})
	client.Logger = slog.NewLogLogger(s.config.Logger.Handler(), slog.LevelDebug)
	client.MultiStatements = true // names and values are sent in hex, so none can end a statement
	client.MaxAllowedPacket, client.ClientFoundRows = mysql.NewConfig().MaxAllowedPacket, false
	s.connectTimeout = max(client.Timeout, s.config.Timeout, 3*time.Second)
	client.Timeout = cmp.Or(client.Timeout, s.connectTimeout)

	client.DialFunc, client.ReadTimeout, client.WriteTimeout = s.sockets.Dial, auxTimeout, auxTimeout
	forAux, err := mysql.NewConnector(client)
	if err != nil {
		return err
	}
	client.DialFunc, client.ReadTimeout, client.WriteTimeout = dialWatched, 0, 0
	forLocks, err := mysql.NewConnector(client)
	if err != nil {
		return err
	}
	conns, pinned := auxConns, pinSettings
	if s.leases {
		conns, pinned = s.preflight.connections, pinned+`SET `+s.leaseIdleTimeout()+`; `
	}
	s.aux.db, s.lockDB = sql.OpenDB(connector{forAux, &s.preflight, pinned}), sql.OpenDB(connector{forLocks, &s.preflight, pinSettings})
	s.aux.db.SetMaxOpenConns(conns)
	s.aux.db.SetMaxIdleConns(conns)
	s.aux.db.SetConnMaxIdleTime(s.idleTimeout)
	s.aux.trimmer = &sqlpool.Trimmer{Trim: func() {
		if !s.leases { // lease mode has few connections, and uses them all the time
			s.aux.db.SetMaxIdleConns(1)
			s.aux.db.SetMaxIdleConns(conns)
		}
	}}
	s.lockDB.SetMaxIdleConns(0)
	return nil
}

// start proves that the server can keep locks, and opens a connection for the first lock.
func (s *store) start(ctx context.Context) error {
	err := s.aux.query(ctx, `SELECT CONVERT(IF(@@lower_case_table_names, LOWER(DATABASE()), DATABASE()) USING binary)`, nil, &s.database)
	if refusal, ok := errors.AsType[readOnlyError](err); ok {
		return refusal // at Open it is a wrong address, and only later an outage
	} else if err != nil {
		return err
	}
	if s.idleTimeout != s.config.TTL && !s.leases {
		s.config.Logger.Info("distlock: the server counts whole seconds, so a dead holder's lock lasts longer than the TTL", "ttl", s.config.TTL, "lasts", s.idleTimeout)
	}
	if s.leases {
		s.aux.schema += s.leasesSchema()
	}
	s.preflight.warnIfReplica(ctx, s.aux)
	writes := !inspectonly.Requested(s.config)
	if writes {
		if err := s.aux.write(ctx, `SELECT 1 FROM distlock_sequence, distlock_rows, distlock_claims, distlock_results LIMIT 0`); err != nil && s.leases {
			return s.adviseOnLeases(err)
		} else if err != nil {
			return err
		}
	}
	if s.leases {
		return nil
	}
	s.warnOfLeases(ctx)
	first := newLockConn(s)
	if s.rowLocks {
		s.dedicated.Put(first)
	} else {
		s.multiplexed = first
	}
	probe := first.submit()
	if err := probe.await(ctx); err != nil {
		return err
	}
	if probe.err == nil && writes {
		s.cleaner.schedule() // processes that were killed have left rows behind
	}
	return probe.err
}

var guarantees = driver.Guarantees{
	AcrossProcesses: true, AcrossMachines: true, Expiry: true, Fencing: true, Fair: true, Quiet: true,
	Inspection: true, ResultBytes: result.Large,
}

func (s *store) Info() driver.Info {
	return driver.Info{TTL: s.config.TTL, Results: results{s}, Tokens: results{s}, Inspector: inspector{store: s}, Guarantees: guarantees}
}

func (s *store) NewClaim(request driver.Request) (driver.Claim, error) {
	key, err := s.key(request.Name, request.Once)
	if err != nil {
		return nil, err
	}
	c := &claim{store: s, key: key, metadata: s.metadata.For(request), listener: request.Listener}
	c.wait = sqlpool.Wait{Lead: request.Lead, Listener: request.Listener}
	if !request.Once {
		c.listedName = request.Name
	}
	return c, nil
}

// key returns, as SQL, the name of the server's lock. It is a stored format.
func (s *store) key(name string, once bool) (string, error) {
	switch {
	case once:
		return s.digest("once", name), nil
	case s.config.Prefix != "":
		return s.digest("lock", name), nil
	case !utf8.ValidString(name), utf8.RuneCountInString(name) > 64, strings.ContainsFunc(name, func(r rune) bool { return r == 0 || r > 0xFFFF }):
		return "", fmt.Errorf("%w: with an empty prefix, a name goes to GET_LOCK as it is: give at most 64 characters of UTF-8, none of them NUL or beyond U+FFFF", driver.ErrInvalidName)
	}
	return "_utf8mb4 " + literal(name), nil
}

// digest includes the database, because named locks are server-wide and tokens are not.
func (s *store) digest(kind, name string) string {
	return "'" + result.Digest(strings.Join([]string{kind, s.database, s.config.Prefix, name}, "\x00")) + "'"
}

// prefixMarker returns, as SQL, the name of a marker that shows the prefix to be in use in named or row mode.
func (s *store) prefixMarker() string { return s.digest("prefix", "") }

// Renew sends one request on each connection, because a lock lasts as long as its connection does.
func (s *store) Renew(ctx context.Context, claims []driver.Claim) []driver.Renewal {
	if slices.ContainsFunc(claims, func(c driver.Claim) bool { return c.(*claim).listedName == "" }) {
		// The holder of a result's lock will need a connection to save, and by then the fleet's waiters may have filled the server.
		s.tasks.Go(func() { _ = s.aux.exec(s.life, `DO 0`) })
	}
	heldOn := func(c driver.Claim) *lockConn { return c.(*claim).heldOn.Load() }
	return sqlpool.Renew(claims, heldOn, func(conn *lockConn) func() driver.Renewal {
		ping := conn.submit()
		return func() driver.Renewal {
			if err := ping.await(ctx); conn.Err() != nil {
				return driver.Renewal{Err: driver.ErrLost}
			} else if err != nil {
				return driver.Renewal{Err: err}
			}
			return driver.Renewal{Expires: ping.confirmed.Add(s.config.TTL)}
		}
	})
}

// multiplexedConn replaces the multiplexed connection if it has failed or stalled.
func (s *store) multiplexedConn() *lockConn {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.multiplexed.Err() != nil || s.multiplexed.checkStalled() {
		s.multiplexed = newLockConn(s)
	}
	return s.multiplexed
}

func (s *store) Close(ctx context.Context) error {
	s.end()
	s.cleaner.close(ctx)
	// Each connection quits before its socket is closed. Otherwise the server logs it as aborted.
	_ = s.aux.db.Close()
	s.tasks.Close(ctx)
	s.aux.trimmer.Stop()
	_ = s.lockDB.Close()
	s.sockets.Close()
	return nil
}
