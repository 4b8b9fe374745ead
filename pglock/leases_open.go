package pglock

import (
	"context"
	_ "embed"

	"github.com/jackc/pgx/v5"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/driverkit/claimid"
	"github.com/distlock/distlock/internal/driverkit/inspectonly"
	"github.com/distlock/distlock/internal/driverkit/leasemode"
	"github.com/distlock/distlock/internal/driverkit/leases"
)

//go:embed leases.sql
var leasesSQL string

const (
	grantLeasesSQL = `GRANT SELECT, INSERT, UPDATE, DELETE ON distlock_leases TO the_role;
GRANT UPDATE ON SEQUENCE distlock_flush TO the_role;
GRANT EXECUTE ON PROCEDURE distlock_edit_leases TO the_role;`
	// setUpKey marks a connection that is set up. Its value is a leaseSetUp.
	setUpKey = "distlock.leases"
	// With pglz, compressing the record is most of the work for a long queue.
	fastestCompression = `SELECT CASE WHEN 'lz4' = ANY(enumvals) THEN 'lz4' ELSE setting END
		FROM pg_settings WHERE name = 'default_toast_compression'`

	// refuseSecondTable stops a role whose search_path differs from getting a table, and so locks, of its own.
	refuseSecondTable = `DO $$ BEGIN IF to_regclass('distlock_leases') IS NULL AND EXISTS (SELECT FROM pg_class WHERE relname = 'distlock_leases') THEN
		RAISE 'another schema has distlock_leases, and Lockers with a table each would not exclude each other: put that schema on this role''s search_path, '
			'or create the tables by hand if they are meant to be apart';
	END IF; END $$;`

	serverMicros = `(extract(epoch FROM now()) * 1000000)::bigint`
	// In the presence row, the version is the time until which the row counts.
	writePresence = `INSERT INTO distlock_leases SELECT $1::bytea, ` + serverMicros + ` + $2::bigint, ''
		FROM set_config('synchronous_commit', 'off', true) AS unhurried, set_config('lock_timeout', '250ms', true) AS bounded
		ON CONFLICT (key) DO UPDATE SET version = excluded.version`
	readPresence = `SELECT EXISTS (SELECT FROM distlock_leases WHERE key = $1::bytea AND version > ` + serverMicros + `)`
)

// A leaseSetUp is what one connection has found.
type leaseSetUp struct {
	ceilingWriter uint32 // the transaction that wrote the ceiling which it has checked
	compression   string
}

// seesOtherModes finds a Locker in another mode by its connections' name, or by the owner metadata of a live claim.
var seesOtherModes = withLocks(`SELECT EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database() AND application_name = $1::text)
	OR EXISTS (SELECT FROM distlock_notes WHERE prefix = $2::bytea AND mark IN (SELECT mark FROM ({advisory_locks}) AS locks))`)

// startLeases is start for lease mode. It closes s if it fails.
func (s *store) startLeases(ctx context.Context) (driver.Driver, error) {
	l := &leaseStore{store: s, listener: claimid.New()[:12]}
	var (
		options leases.Options
		writes  bool
	)
	err := s.onAuxiliary(ctx, func(conn *pgx.Conn) error {
		server := serverOf(conn)
		if !server.pooled && s.maxConns >= leasemode.Conns { // through a pooler, LISTEN succeeds and hears nothing
			options.Listen, options.IDSuffix = l.listen, "."+l.listener
		}
		if writes = !s.postponesSetUp(server); writes {
			return l.setUp(ctx, conn)
		}
		return nil
	})
	if err == nil {
		announce := func(ctx context.Context) (bool, error) { return l.announce(ctx, writes) }
		err = leasemode.Watch(ctx, s.life, &s.tasks, s.config, announce)
	}
	if err != nil {
		_ = s.Close(ctx)
		return nil, adviseOnLeases(err)
	}
	kit, err := leases.New(ctx, l, s.config, options)
	return leasemode.NewDriver(kit, s, s.leaseConns()), err
}

// leaseConns is the size of the pool in lease mode. One more connection is for LISTEN.
func (s *store) leaseConns() int { return min(s.maxConns, leasemode.Conns-1) }

// postponesSetUp reports whether Open must leave the tables for the first lock to create.
// Opening a Locker must not start a second set of tables, because the Locker may only inspect.
func (s *store) postponesSetUp(server serverInfo) bool {
	return inspectonly.Requested(s.config) || !server.hasTables && server.otherSchemas != ""
}

// setUp creates what is missing and reserves tokens, once for each connection.
func (l *leaseStore) setUp(ctx context.Context, conn *pgx.Conn) error {
	server, data := serverOf(conn), conn.PgConn().CustomData()
	if data[setUpKey] != nil {
		return nil
	}
	var missing string
	if !server.hasTables {
		missing = schemaSQL
	}
	if !server.hasLeases {
		missing += leasesSQL
	}
	if missing != "" {
		if err := createTables(ctx, conn, refuseSecondTable+missing); err != nil {
			return err
		}
	}
	var found leaseSetUp
	err := conn.QueryRow(ctx, fastestCompression).Scan(&found.compression)
	if err == nil {
		_, found.ceilingWriter, err = l.store.reserveTokens(ctx, conn)
	}
	if err == nil {
		data[setUpKey] = found
	}
	return err
}

func (l *leaseStore) announce(ctx context.Context, writes bool) (bool, error) {
	s := l.store
	if writes {
		key, span := []byte(leasemode.PresenceKey(s.config)), leasemode.Presence.Microseconds()
		_, err := collect(ctx, s, pgx.RowTo[bool], "", writePresence, key, span)
		if err != nil && sqlState(err) != lockTimedOut {
			return false, err
		}
	}
	seen, err := collect(ctx, s, pgx.RowTo[bool], withoutMetadata, seesOtherModes, applicationName("distlock:", s.config), []byte(s.config.Prefix))
	return err == nil && seen[0], err
}

// warnOfLeases is for the other modes. It stays silent if the role may not read distlock_leases.
func (s *store) warnOfLeases(ctx context.Context, conn *pgx.Conn) {
	if seen, err := query(ctx, conn, pgx.RowTo[bool], readPresence, []byte(leasemode.PresenceKey(s.config))); err == nil && seen[0] {
		leasemode.Warn(s.config)
	}
}

// adviseOnLeases adds lease mode's own objects to the advice for a role that lacks rights.
func adviseOnLeases(err error) error {
	return leasemode.Advise(err, createTablesFirst, leasesSQL+grantLeasesSQL)
}
