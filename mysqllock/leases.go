package mysqllock

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/driverkit/inspectonly"
	"github.com/distlock/distlock/internal/driverkit/leasemode"
	"github.com/distlock/distlock/internal/driverkit/leases"
)

// A leaseStore is lease mode's [leases.Store]. Each record is a row of distlock_leases, and
// its version is a random number. Every request goes through the auxiliary pool.
type leaseStore struct{ store *store }

// startLeases follows start in lease mode. It closes s if it fails.
func (s *store) startLeases(ctx context.Context) (driver.Driver, error) {
	l := leaseStore{s}
	if err := leasemode.Watch(ctx, s.life, &s.tasks, s.config, l.announce); err != nil {
		_ = s.Close(ctx)
		return nil, err
	}
	kit, err := leases.New(ctx, l, s.config, leases.Options{MaxKey: s.preflight.variables().longestKey()})
	return leasemode.NewDriver(kit, results{s}, s.preflight.connections), err
}

// announce finds a Locker in another mode by its marker, or by the owner metadata of its recent
// or live claims. In the presence row, the version is the time until which the row counts.
func (l leaseStore) announce(ctx context.Context) (mixed bool, err error) {
	s, span := l.store, leasemode.Presence.Microseconds()
	if !inspectonly.Requested(s.config) {
		err = s.aux.write(ctx, fmt.Sprintf(`INSERT INTO distlock_leases VALUES (%s, %s + %d, '') ON DUPLICATE KEY UPDATE version = VALUES(version)`,
			literal(leasemode.PresenceKey(s.config)), serverMicros, span))
	}
	if err == nil || isContention(err) {
		err = s.aux.queryIfExists(ctx, fmt.Sprintf(`SELECT NOT IS_FREE_LOCK(%s) OR EXISTS (SELECT 1 FROM distlock_claims
			WHERE prefix = %s AND (queued > %s - %d OR NOT IS_FREE_LOCK(%s)))`,
			s.prefixMarker(), literal(s.config.Prefix), serverMicros, span, markerColumn), nil, &mixed)
	}
	return mixed, s.adviseOnLeases(err)
}

// warnOfLeases is for the other modes. It stays silent if the user may not read distlock_leases.
func (s *store) warnOfLeases(ctx context.Context) {
	var mixed bool
	if s.aux.query(ctx, `SELECT version > `+serverMicros+` FROM distlock_leases WHERE lock_key = `+literal(leasemode.PresenceKey(s.config)), nil, &mixed) == nil && mixed {
		leasemode.Warn(s.config)
	}
}

func (l leaseStore) Read(ctx context.Context, keys []string) (leases.Reply, error) {
	reply, err := l.query(ctx, keyIn(keys))
	return leasemode.InOrder(reply, keys), err
}

func (l leaseStore) List(ctx context.Context, prefix, cursor string) (leases.Reply, error) {
	reply, err := l.query(ctx, fmt.Sprintf(`lock_key >= %s AND lock_key < %s ORDER BY lock_key LIMIT %d`,
		literal(max(prefix, cursor)), literal(leasemode.End(prefix)), leasemode.PageSize))
	return leasemode.Page(reply), err
}

func keyIn(keys []string) string {
	literals := make([]string, len(keys))
	for i, key := range keys {
		literals[i] = literal(key)
	}
	return `lock_key IN (` + strings.Join(literals, ", ") + `)`
}

// query creates no tables, so that inspection does not. The row with an empty key has the time.
func (l leaseStore) query(ctx context.Context, condition string) (reply leases.Reply, err error) {
	const clock = `SELECT X'', CAST(` + serverMicros + ` AS BINARY)`
	var record leases.Record
	each := func() {
		if record.Key != "" {
			reply.Records = append(reply.Records, record)
		} else if micros, err := strconv.ParseInt(record.Value, 10, 64); err == nil {
			reply.Now = time.UnixMicro(micros)
		}
	}
	statement := clock + ` UNION ALL (SELECT lock_key, value FROM distlock_leases WHERE ` + condition + `)`
	if err = l.store.aux.query(ctx, statement, each, &record.Key, &record.Value); errorNumber(err) == noSuchTable {
		err = l.store.aux.query(ctx, clock, each, &record.Key, &record.Value)
	}
	return reply, l.store.adviseOnLeases(err)
}

// leaseIdleTimeout has the server close a connection that the pool should have closed.
func (s *store) leaseIdleTimeout() string {
	return fmt.Sprintf(`wait_timeout = %d`, s.idleTimeout/time.Second+2)
}

func (l leaseStore) Close(ctx context.Context) error { return l.store.Close(ctx) }

// adviseOnLeases adds lease mode's own table to the advice for a user who lacks rights.
func (s *store) adviseOnLeases(err error) error {
	if err == nil {
		return nil
	}
	return leasemode.Advise(err, grantSQL, s.leasesSchema()+grantLeasesSQL)
}

func (s *store) leasesSchema() string {
	return strings.Replace(leasesSQL, strconv.Itoa(longestKey), strconv.Itoa(s.preflight.variables().longestKey()), 1)
}
