package mysqllock

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/go-sql-driver/mysql"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/dialer"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/leases"
	"github.com/distlock/distlock/internal/sqlstore"
)

// A store is the [sqlstore.Server] of one Locker.
type store struct {
	settings
	config driver.Config
	// idleSeconds is the TTL, rounded up to the server's whole seconds.
	idleSeconds int
	// database is the database's name as it goes into keys.
	database string

	sockets    *dialer.Set
	preflight  preflight
	pool       *sql.DB // runs everything but companion locks
	companions *sql.DB // opens each conn, and keeps no idle connections

	mu       sync.Mutex // guards sequence
	sequence int64      // the highest that this Locker has drawn
}

func newConnector(client *mysql.Config, chosen settings, config driver.Config) (*driver.Connector, error) {
	driver.Apply(config, &chosen)
	if err := chosen.Check(config); err != nil {
		return nil, err
	}
	if client.DBName == "" {
		return nil, errors.New("no database is named, and the tokens need a table: write the URL like mysql://USER:PASSWORD@HOST/DATABASE")
	}
	if _, err := mysql.NewConnector(client); err != nil {
		return nil, err
	}
	return &driver.Connector{Guarantees: chosen.Guarantees(), Connect: func(ctx context.Context) (driver.Driver, error) {
		return connect(ctx, client.Clone(), chosen, config)
	}}, nil
}

// connect takes ownership of client.
func connect(ctx context.Context, client *mysql.Config, chosen settings, config driver.Config) (driver.Driver, error) {
	s := &store{settings: chosen, config: config, idleSeconds: int(math.Ceil(config.TTL.Seconds()))}
	s.preflight = preflight{logger: config.Logger, database: client.DBName, connections: s.RecordConns()}
	if !s.Leases {
		s.preflight.connections += s.MaxConns
	}
	if err := s.makePools(client); err != nil {
		return nil, err
	}
	if err := s.start(ctx); err != nil {
		_ = s.Close(ctx)
		return nil, err
	}
	return sqlstore.New(ctx, s, s.RecordConns(), s.Settings, config, leases.Options{MaxKey: s.preflight.variables().longestKey()})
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
	client.Timeout = cmp.Or(client.Timeout, max(s.config.Timeout, 3*time.Second))
	// The timeouts bound the attempts to connect that database/sql makes in the background. In an outage they would fill the pool.
	client.DialFunc, client.ReadTimeout, client.WriteTimeout = s.sockets.Dial, sqlstore.SetupTimeout, sqlstore.SetupTimeout
	forPool, err := mysql.NewConnector(client)
	if err != nil {
		return err
	}
	client.DialFunc, client.ReadTimeout, client.WriteTimeout = s.dialForConn, 0, 0
	forCompanions, err := mysql.NewConnector(client)
	if err != nil {
		return err
	}
	s.pool = sql.OpenDB(connector{forPool, &s.preflight, pinSettings + `SET ` + s.poolTimeout() + `; `})
	s.pool.SetMaxOpenConns(s.RecordConns())
	s.pool.SetMaxIdleConns(s.RecordConns())
	s.pool.SetConnMaxIdleTime(time.Duration(s.idleSeconds) * time.Second)
	s.companions = sql.OpenDB(connector{forCompanions, &s.preflight, pinSettings})
	s.companions.SetMaxIdleConns(0)
	return nil
}

// poolTimeout has the server close a connection that the pool should have closed.
func (s *store) poolTimeout() string { return fmt.Sprint(`wait_timeout = `, s.idleSeconds+2) }

// start proves that the server can keep locks.
func (s *store) start(ctx context.Context) error {
	err := s.query(ctx, `SELECT CONVERT(IF(@@lower_case_table_names, LOWER(DATABASE()), DATABASE()) USING binary)`, nil, &s.database)
	if refusal, ok := errors.AsType[readOnlyError](err); ok {
		return refusal // at Open it is a wrong address, and only later an outage
	} else if err != nil {
		return err
	}
	s.warnIfReplica(ctx)
	if s.config.InspectOnly {
		return nil
	}
	return s.write(ctx, readTables)
}

// digest includes the database, because named locks are server-wide and tokens are not.
func (s *store) digest(kind, name string) string {
	return "'" + format.Digest(strings.Join([]string{kind, s.database, s.config.Prefix, name}, "\x00")) + "'"
}

// Close lets each idle connection quit before its socket is closed. Otherwise the server logs it as aborted.
func (s *store) Close(context.Context) error {
	_, _ = s.pool.Close(), s.companions.Close()
	s.sockets.Close()
	return nil
}
