package pglock

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/leases"
	"github.com/distlock/distlock/internal/sqlstore"
)

const (
	// fromLeases gives one row with the time, even if no lease matches.
	fromLeases = `SELECT clock_timestamp(), key, value FROM (SELECT) AS clock LEFT JOIN (SELECT * FROM distlock_leases WHERE `
	readLeases = fromLeases + `key = ANY($1::bytea[])) AS leases ON true`
	listLeases = fromLeases + `key >= $1::bytea AND key < $2::bytea ORDER BY key LIMIT $3::int) AS leases ON true`
	editLeases = `CALL distlock_edit_leases($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17,
		$18, $19, $20, $21, $22, $23, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL)`
	emptyLeases = `WITH distlock_leases (key, version, value) AS (SELECT ''::bytea, 0::bigint, ''::bytea WHERE false) `
)

func (s *store) Read(ctx context.Context, keys []string) (leases.Reply, error) {
	wanted := make([][]byte, len(keys))
	for i, key := range keys {
		wanted[i] = []byte(key)
	}
	reply, err := s.readRecords(ctx, readLeases, wanted)
	return sqlstore.InOrder(reply, keys), err
}

func (s *store) List(ctx context.Context, prefix, cursor string) (leases.Reply, error) {
	reply, err := s.readRecords(ctx, listLeases, []byte(max(prefix, cursor)), []byte(sqlstore.End(prefix)), sqlstore.PageSize)
	return sqlstore.Page(reply), err
}

// readRecords creates no tables, so that inspection does not.
func (s *store) readRecords(ctx context.Context, sql string, arguments ...any) (reply leases.Reply, _ error) {
	rows, err := collect(ctx, s, false, pgx.RowToStructByPos[timedRecord], sql, arguments...)
	if sqlState(err) == noSuchTable {
		rows, err = collect(ctx, s, false, pgx.RowToStructByPos[timedRecord], emptyLeases+sql, arguments...)
	}
	for _, r := range rows {
		reply.Now = r.Now
		if r.Key != nil {
			reply.Records = append(reply.Records, leases.Record{Key: string(r.Key), Value: string(r.Value)})
		}
	}
	return reply, err
}

type timedRecord struct {
	Now        time.Time
	Key, Value []byte
}

func (s *store) Edit(ctx context.Context, edits []leases.Edit) (reply leases.Reply, err error) {
	allowed := timeLeft(ctx)
	err = s.use(ctx, true, func(conn *pgx.Conn) (err error) {
		// An interrupted call costs its connection, and new connections would overload a busy server further.
		if timeLeft(ctx) < allowed/2 {
			reply = sqlstore.AllLocked(edits)
			return nil
		}
		reply, err = s.edit(ctx, conn, edits, false)
		// If the queue of NOTIFY or the lock table is full, holders must still renew and release. Waiters are left to their heartbeats.
		if state := sqlState(err); state == limitExceeded || state == outOfMemory {
			reply, err = s.edit(ctx, conn, edits, true)
		}
		if state := sqlState(err); state == lockTimedOut || state == deadlockDetected {
			reply, err = sqlstore.AllLocked(edits), nil
		}
		return err
	})
	return reply, err
}

func timeLeft(ctx context.Context) time.Duration {
	if deadline, limited := ctx.Deadline(); limited {
		return time.Until(deadline)
	}
	return time.Hour
}

// edit makes one call, which commits before it answers. So a client that is frozen or cut off leaves no row locked.
func (s *store) edit(ctx context.Context, conn *pgx.Conn, edits []leases.Edit, sparing bool) (leases.Reply, error) {
	var (
		keys, matches, lines   [][]byte
		keepUntils, joinUntils []int64
		probes                 []int64
		lastChanges, limits    []int32
		fields, likes          []string
		broken                 = []string{}
		durable, tries, joins  bool
	)
	for _, e := range edits {
		for _, c := range e.Changes {
			rule := c.Admission()
			fields, likes, limits = append(fields, rule.Field), append(likes, rule.Like), append(limits, int32(rule.Limit))
			matches, lines = append(matches, []byte(c.Match())), append(lines, []byte(c.Line()))
			joinUntils, tries = append(joinUntils, c.JoinUntil), tries || c.Grant()
			joins = joins || c.JoinUntil != 0
		}
		keys, keepUntils = append(keys, []byte(e.Key)), append(keepUntils, e.KeepUntil)
		lastChanges, broken = append(lastChanges, int32(len(matches))), append(broken, e.Broken...)
		durable = durable || e.Durable && s.commitsDurably()
		if s.Leases {
			probes = append(probes, s.probeKey(e.Key))
		}
	}
	var (
		data             = conn.PgConn().CustomData()
		prepared         = data[setUpKey].(setUpResult)
		mode             = pgx.QueryExecModeCacheStatement
		records          [][]byte
		found, contested []bool
		drawn            *int64
		clock, waited    int64
	)
	var markerKey, marker, epoch []byte
	var position *int64
	if joins && !s.config.NoGracePeriod {
		markerKey = []byte(sqlstore.MarkerKey(s.config))
	}
	if serverOf(conn).pooled {
		mode = pgx.QueryExecModeCacheDescribe
	}
	err := conn.QueryRow(ctx, editLeases, mode, keys, keepUntils, lastChanges, matches, lines, joinUntils, fields, likes,
		limits, broken, []byte(leases.NewHeader()), 1+rand.Int64N(math.MaxInt64), durable, sparing,
		fmt.Sprint(max(min(edits[0].QueueWait(s.config.TTL), timeLeft(ctx)/2).Milliseconds(), 1)), fmt.Sprint(leases.LockWait(s.config.TTL).Milliseconds()),
		prepared.compression, s.highest.Load()+1, prepared.ceilingWriter, serverOf(conn).start, probes, s.multiplexed.Load(), markerKey,
	).Scan(&records, &found, &contested, &drawn, &clock, &waited, &epoch, &marker, &position)
	switch {
	case err != nil:
		return leases.Reply{}, err
	case drawn == nil && tries:
		return leases.Reply{}, errOutOfRange
	case drawn == nil: // the next waiter was only woken, and draws its own
		drawn = new(int64)
	}
	s.recordToken(*drawn)
	reply := leases.Reply{Now: time.UnixMicro(clock), Waited: time.Duration(waited) * time.Microsecond}
	if position != nil {
		reply.Evidence = driver.Evidence{Epoch: string(epoch), Marker: string(marker), Position: *position}
	}
	reply.Records = make([]leases.Record, len(edits))
	for i, e := range edits {
		reply.Records[i] = leases.Record{Value: string(records[i]), Found: found[:len(e.Changes)], Sequence: *drawn, Contested: contested[i]}
		found = found[len(e.Changes):]
		if records[i] == nil {
			reply.Records[i].Outcome = leases.Locked
		}
	}
	return reply, nil
}

// vacuum does not wait for autovacuum, which comes once a minute at most. Truncating the table would lock it.
func (s *store) vacuum(ctx context.Context) error {
	return s.use(ctx, false, func(conn *pgx.Conn) error {
		return conn.PgConn().Exec(ctx, `VACUUM (SKIP_LOCKED, TRUNCATE false) distlock_leases`).Close()
	})
}

// commitsDurably is false where a crash ends every companion lock anyway, and the grace period covers the entries that it loses.
func (s *store) commitsDurably() bool { return s.Leases || s.config.NoGracePeriod }

// probeKey returns the advisory key of a record's lock, for lease mode.
func (s *store) probeKey(record string) int64 {
	parts := strings.SplitN(record, "/", 3) // the prefix, the kind and the name
	return s.hashedKey(parts[2], parts[1] == "once")
}

// listen takes its connection out of the pool. It checks that connection once every TTL,
// because a server that has been replaced or cut off simply stays silent.
func (s *store) listen(ctx context.Context, notify func(leases.Notice)) error {
	pooled, err := s.acquire(ctx)
	if err != nil {
		return err
	}
	conn := pooled.Hijack()
	defer hangUp(conn)
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	s.commits.stopListening.Store(&stop)
	for subscribed := false; ; subscribed = true {
		bounded, cancel := context.WithTimeout(ctx, s.config.Timeout)
		_, err := conn.PgConn().Exec(bounded, `LISTEN distlock_leases; LISTEN distlock_leases`+s.listener).ReadAll()
		cancel()
		if err != nil || s.hasLeft(serverOf(conn)) {
			return cmp.Or(classify(err), errReplaced)
		}
		if !subscribed {
			notify(leases.Notice{})
		}
		bounded, cancel = context.WithTimeout(ctx, s.config.TTL)
		for heard, err := conn.WaitForNotification(bounded); err == nil; heard, err = conn.WaitForNotification(bounded) {
			notify(s.parseNotice(heard.Payload))
		}
		cancel()
	}
}

// parseNotice reads "ID" or "ID DEADLINE PROBED SEQUENCE". In lease mode, only a
// probe shows that no transaction has the lock, so a hold that comes without one is not taken.
func (s *store) parseNotice(payload string) (notice leases.Notice) {
	var probed bool
	_, _ = fmt.Sscan(payload, &notice.ID, &notice.Deadline, &probed, &notice.Sequence)
	s.recordToken(notice.Sequence)
	if s.Leases && !probed {
		notice.Sequence = 0
	}
	return notice
}
