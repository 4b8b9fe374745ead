package pglock

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/distlock/distlock/internal/driverkit/leasemode"
	"github.com/distlock/distlock/internal/driverkit/leases"
)

const (
	// fromLeases gives one row with the time, even if no lease matches.
	fromLeases = `SELECT clock_timestamp(), key, value FROM (SELECT) AS clock LEFT JOIN (SELECT * FROM distlock_leases WHERE `
	readLeases = fromLeases + `key = ANY($1::bytea[])) AS leases ON true`
	listLeases = fromLeases + `key >= $1::bytea AND key < $2::bytea ORDER BY key LIMIT $3::int) AS leases ON true`
	editLeases = `CALL distlock_edit_leases($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17,
		$18, $19, $20, NULL, NULL, NULL, NULL, NULL)`
	emptyLeases = `WITH distlock_leases (key, version, value) AS (SELECT ''::bytea, 0::bigint, ''::bytea WHERE false) `
)

// A leaseStore is lease mode's [leases.Store]. Each record is a row of distlock_leases, and
// its version is a random number. Every request goes through the auxiliary pool.
type leaseStore struct {
	store *store
	// listener ends the ids of the Locker's entries, and the name of its own channel.
	listener string
}

func (l *leaseStore) Read(ctx context.Context, keys []string) (leases.Reply, error) {
	wanted := make([][]byte, len(keys))
	for i, key := range keys {
		wanted[i] = []byte(key)
	}
	reply, err := l.query(ctx, readLeases, wanted)
	return leasemode.InOrder(reply, keys), err
}

func (l *leaseStore) List(ctx context.Context, prefix, cursor string) (leases.Reply, error) {
	reply, err := l.query(ctx, listLeases, []byte(max(prefix, cursor)), []byte(leasemode.End(prefix)), leasemode.PageSize)
	return leasemode.Page(reply), err
}

// query creates no tables, so that inspection does not.
func (l *leaseStore) query(ctx context.Context, sql string, arguments ...any) (reply leases.Reply, err error) {
	type row struct {
		Now   time.Time
		Key   []byte
		Value []byte
	}
	rows, err := collect(ctx, l.store, pgx.RowToStructByPos[row], emptyLeases, sql, arguments...)
	for _, r := range rows {
		reply.Now = r.Now
		if r.Key != nil {
			reply.Records = append(reply.Records, leases.Record{Key: string(r.Key), Value: string(r.Value)})
		}
	}
	return reply, adviseOnLeases(err)
}

func (l *leaseStore) Edit(ctx context.Context, edits []leases.Edit) (reply leases.Reply, err error) {
	err = l.store.committing(ctx, func(conn *pgx.Conn) (err error) {
		if err = l.setUp(ctx, conn); err == nil {
			reply, err = l.edit(ctx, conn, edits, true)
		}
		if sqlState(err) == limitExceeded { // the queue of NOTIFY is full, so waiters are left to their heartbeats
			reply, err = l.edit(ctx, conn, edits, false)
		}
		switch state := sqlState(err); {
		case state == readOnly:
			return errStandby
		case state == lockTimedOut, state == deadlockDetected:
			reply = leasemode.AllLocked(edits)
			return nil
		case err != nil:
			_ = conn.Close(ctx) // the next connection sets up whatever is missing, and reserves more tokens
		}
		return err
	})
	return reply, adviseOnLeases(err)
}

// edit makes one call, which commits before it answers. So a client that is frozen or cut off leaves no row locked.
func (l *leaseStore) edit(
	ctx context.Context, conn *pgx.Conn, edits []leases.Edit, notifies bool,
) (leases.Reply, error) {
	var (
		keys, matches, lines   [][]byte
		keepUntils, joinUntils []int64
		lastChanges, limits    []int32
		fields, likes          []string
		broken                 = []string{}
		durable, tries         bool
	)
	for _, e := range edits {
		for _, c := range e.Changes {
			rule := c.Admission()
			fields, likes, limits = append(fields, rule.Field), append(likes, rule.Like), append(limits, int32(rule.Limit))
			matches, lines = append(matches, []byte(c.Match())), append(lines, []byte(c.Line()))
			joinUntils, tries = append(joinUntils, c.JoinUntil), tries || c.Grant()
		}
		keys, keepUntils = append(keys, []byte(e.Key)), append(keepUntils, e.KeepUntil)
		lastChanges, broken = append(lastChanges, int32(len(matches))), append(broken, e.Broken...)
		durable = durable || e.Durable
	}
	var (
		s, data       = l.store, conn.PgConn().CustomData()
		prepared      = data[setUpKey].(leaseSetUp)
		mode          = pgx.QueryExecModeCacheStatement
		records       [][]byte
		found         []bool
		drawn         *int64
		clock, waited int64
	)
	if serverOf(conn).pooled {
		mode = pgx.QueryExecModeCacheDescribe
	}
	err := conn.QueryRow(ctx, editLeases, mode, keys, keepUntils, lastChanges, matches, lines, joinUntils, fields, likes,
		limits, broken, []byte(leases.NewHeader()), 1+rand.Int64N(math.MaxInt64), durable, notifies,
		fmt.Sprint(edits[0].QueueWait(s.config.TTL).Milliseconds()), fmt.Sprint(leases.LockWait(s.config.TTL).Milliseconds()),
		prepared.compression, s.highest.Load()+1, prepared.ceilingWriter, serverOf(conn).start,
	).Scan(&records, &found, &drawn, &clock, &waited)
	switch {
	case err != nil:
		return leases.Reply{}, err
	case data[unreplicatedKey] != nil:
		return leases.Reply{}, errUnreplicated
	case drawn == nil && tries:
		pool, _ := s.auxiliary()
		pool.Reset() // its other connections have the same reservation
		return leases.Reply{}, errOutOfRange
	case drawn == nil: // the next waiter was only woken, and draws its own
		drawn = new(int64)
	}
	s.recordToken(*drawn)
	reply := leases.Reply{Now: time.UnixMicro(clock), Waited: time.Duration(waited) * time.Microsecond}
	reply.Records = make([]leases.Record, len(edits))
	for i, e := range edits {
		reply.Records[i] = leases.Record{Value: string(records[i]), Found: found[:len(e.Changes)], Sequence: *drawn}
		found = found[len(e.Changes):]
		if records[i] == nil {
			reply.Records[i].Outcome = leases.Locked
		}
	}
	return reply, nil
}

// listen takes its connection out of the pool. It checks that connection once every TTL,
// because a server that has been replaced or cut off simply stays silent.
func (l *leaseStore) listen(ctx context.Context, notify func(leases.Notice)) error {
	s := l.store
	pooled, err := s.acquire(ctx)
	if err != nil {
		return err
	}
	conn := pooled.Hijack()
	defer func() { _ = conn.Close(ctx); _ = conn.PgConn().Conn().Close() }()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	s.commits.stopListening.Store(&stop)
	for subscribed := false; ; subscribed = true {
		bounded, cancel := context.WithTimeout(ctx, s.config.Timeout)
		_, err := conn.PgConn().Exec(bounded, `LISTEN distlock_leases; LISTEN distlock_leases`+l.listener).ReadAll()
		if cancel(); err != nil || s.hasLeft(serverOf(conn)) {
			return cmp.Or(classify(err), errReplaced)
		}
		if !subscribed {
			notify(leases.Notice{})
		}
		bounded, cancel = context.WithTimeout(ctx, s.config.TTL)
		for heard, err := conn.WaitForNotification(bounded); err == nil; heard, err = conn.WaitForNotification(bounded) {
			notify(l.parseNotice(heard.Payload))
		}
		cancel()
	}
}

// parseNotice reads "ID" or "ID DEADLINE SEQUENCE".
func (l *leaseStore) parseNotice(payload string) leases.Notice {
	id, rest, _ := strings.Cut(payload, " ")
	deadline, sequence, _ := strings.Cut(rest, " ")
	notice := leases.Notice{ID: id}
	if number, _ := strconv.ParseInt(sequence, 10, 64); number > 0 {
		l.store.recordToken(number)
		notice.Sequence = number
		notice.Deadline, _ = strconv.ParseInt(deadline, 10, 64)
	}
	return notice
}

func (l *leaseStore) Close(ctx context.Context) error { return l.store.Close(ctx) }
