package mysqllock_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/once"
)

// The server's own limits are all far below the TTL, and its defaults are unusual.
func TestLocks(t *testing.T) {
	t.Parallel()
	server := testserver.MySQL(t, "wait_timeout=2", "max_statement_time=2", "default_time_zone=+13:00", "transaction_isolation=SERIALIZABLE")
	concurrently(t, server, map[string]func(database){
		"ServersLimitsEndNoHoldOrWait":       inBothModes(serversLimitsEndNoHoldOrWait),
		"IdleNoticeBehindAReplyIsNoRefusal":  inBothModes(idleNoticeBehindAReplyIsNoRefusal),
		"KilledHolderIsToldFirst":            inBothModes(killedHolderIsToldFirst),
		"NullIsNotAGrant":                    inBothModes(nullIsNotAGrant),
		"DroppedTablesAreMadeAgain":          inBothModes(droppedTablesAreMadeAgain),
		"StoredFormat":                       inBothModes(storedFormat),
		"RaiseCoversWaiters":                 inEveryMode(raiseCoversWaiters),
		"RaisesDuringGrantsNeverLowerTokens": inEveryMode(raisesDuringGrantsNeverLowerTokens),
		"ResultIsLoadedWithItsToken":         inEveryMode(resultIsLoadedWithItsToken),
		"LazyLockerPingsAndShowsLabels":      inEveryMode(lazyLockerPingsAndShowsLabels),
		"DatabasesAreApart":                  databasesAreApart,
		"PlainSQLSharesRows":                 plainSQLSharesRows,
		"EmptyPrefixSharesNamedLocks":        inBothModes(emptyPrefixSharesNamedLocks),
		"ManyLocksShareOneConnection":        manyLocksShareOneConnection,
		"RowCapNeverDeadlocks":               rowCapNeverDeadlocks,
	})
}

func serversLimitsEndNoHoldOrWait(d database) {
	lease := locktest.Lock(d, locktest.Open(d, d.url), "job")
	b, link := locktest.OpenLinked(d, d.url)
	waiter := locktest.Start(d.Context(), b, "job")
	d.awaitClaims("job", 2)
	locktest.Lasts(d, lease, 5*time.Second)
	d.exec("KILL " + d.value("SELECT IS_USED_LOCK("+jobKey+")"))
	locktest.Lost(d, lease, locktest.Prompt)
	successor := locktest.Granted(d, waiter, locktest.Timeout)
	link.Cut()
	locktest.Lost(d, successor, locktest.Prompt)
}

// A noticeConn adds an error packet to the reply to the first attempt on a lock. Oracle's MySQL sends
// such a packet when it closes an idle connection, and after a partition it arrives with the last reply.
type noticeConn struct {
	net.Conn
	attempted atomic.Bool
	added     *atomic.Bool
}

func (c *noticeConn) Write(request []byte) (int, error) {
	c.attempted.Store(strings.Contains(string(request), "<=> CONNECTION_ID(), 0,"))
	return c.Conn.Write(request)
}

func (c *noticeConn) Read(into []byte) (int, error) {
	size, err := c.Conn.Read(into)
	if err == nil && c.attempted.Load() && !c.added.Swap(true) {
		size += copy(into[size:], "\x0d\x00\x00\x00\xff\xbf\x0f#HY000idle") // error 4031
	}
	return size, err
}

func idleNoticeBehindAReplyIsNoRefusal(d database) {
	var added atomic.Bool
	locker := locktest.Open(d, d.url, distlock.WithSetting(func(config *driver.Config) {
		config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, network, address)
			return &noticeConn{Conn: conn, added: &added}, err
		}
	}))
	if err := locktest.Lock(d, locker, "job").Unlock(d.Context()); !added.Load() || err != nil && !errors.Is(err, distlock.ErrLost) {
		d.Fatalf("a reply had the notice behind it: %t; Unlock: %v", added.Load(), err)
	}
	locktest.Cycle(d, locker, "job")
}

// waiters counts those whom the server still has in a queue.
func (d database) waiters() int {
	return locktest.Succeeds(strconv.Atoi(d.value("SELECT COUNT(*) FROM information_schema.processlist WHERE db = DATABASE() AND command = 'Query' AND state = 'User lock'")))(d)
}

func killedHolderIsToldFirst(d database) {
	other := locktest.Open(d, d.url)
	locktest.ToldFirst(d.T, d.url, func() { d.exec("KILL " + d.value("SELECT IS_USED_LOCK("+jobKey+")")) }, func(ctx context.Context) error {
		return take(ctx, other)
	})
}

// A wait for a named lock that is interrupted gives NULL, and no error.
func nullIsNotAGrant(d database) {
	plain := d.plainSession()
	locktest.Must(d, plain("DO GET_LOCK("+jobKey+", 0)"))
	locker := locktest.Open(d, d.url)
	waiter := locktest.Start(d.Context(), locker, "job")
	for range 3 {
		locktest.Eventually(d, "it blocks", func() bool { return d.waiters() == 1 })
		// The wait may have just ended by itself.
		_, _ = d.admin.Exec("KILL QUERY " + d.value("SELECT MAX(id) FROM information_schema.processlist WHERE db = DATABASE() AND state = 'User lock'"))
	}
	if line := locktest.Succeeds(locker.Inspect(d.Context(), "job"))(d); len(waiter) > 0 || len(line.Holders) != 1 || !line.Holders[0].Foreign {
		d.Fatalf("the waiter stopped waiting, or is shown as a holder: %+v", line)
	}
	locktest.Must(d, plain("DO RELEASE_LOCK("+jobKey+")"))
	locktest.Granted(d, waiter, locktest.Timeout)
}

func droppedTablesAreMadeAgain(d database) {
	locker := locktest.Open(d, d.url+"&lock_delay=0s")
	earlier := locktest.Cycle(d, locker, "job")
	for _, table := range []string{"distlock_sequence", "distlock_leases", "distlock_rows"} {
		d.exec("DROP TABLE " + table)
		later := locktest.Cycle(d, locker, "job")
		if later <= earlier {
			d.Errorf("without %s, token %d came after %d", table, later, earlier)
		}
		earlier = later
	}
}

func storedFormat(d database) {
	locker := locktest.Open(d, d.url)
	d.expect(`SELECT GROUP_CONCAT(table_name, '.', column_name, ' ', data_type ORDER BY table_name, ordinal_position SEPARATOR ', ')
		FROM information_schema.columns WHERE table_schema = DATABASE()`,
		"distlock_leases.lock_key varbinary, distlock_leases.version bigint, distlock_leases.value mediumblob, "+
			"distlock_results.prefix varbinary, distlock_results.name varbinary, distlock_results.token bigint, "+
			"distlock_results.expires bigint, distlock_results.value mediumblob, "+
			"distlock_rows.lock_key varbinary, distlock_sequence.id tinyint, distlock_sequence.latest bigint")

	lease := locktest.Lock(d, locker, "job")
	holder, sequence := d.value("SELECT IS_USED_LOCK("+jobKey+")"), fmt.Sprint(lease.Token()/64)
	d.expect("SELECT IS_USED_LOCK('distlock-companions-"+holder+"') = "+holder, "1")
	d.expect("SELECT CONCAT_WS(' ', id, latest, ABS(latest / 1e6 - UNIX_TIMESTAMP()) < 60) FROM distlock_sequence", "1 "+sequence+" 1")
	rows := map[bool]string{false: "0", true: "1"}[strings.HasSuffix(d.url, "row")]
	d.expect("SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED; SELECT COUNT(*) FROM distlock_rows WHERE lock_key = "+jobKey, rows)

	var token int64
	locktest.Succeeds(once.Do(d.Context(), locker, "order-7", time.Hour, func(context.Context) ([]byte, error) {
		d.expect(`SELECT CONCAT(IS_FREE_LOCK(SHA2(CONCAT_WS(0x00, 'once', DATABASE(), 'distlock', 'order-7'), 256)), ' ',
			GROUP_CONCAT(lock_key ORDER BY lock_key)) FROM distlock_leases`, "0 distlock#marker,distlock/lock/job,distlock/once/order-7")
		token = 64 * locktest.Succeeds(strconv.ParseInt(d.value("SELECT latest FROM distlock_sequence"), 10, 64))(d)
		return []byte("paid"), nil
	}))(d)
	d.expect("SELECT CONCAT_WS(' ', prefix, name, token, ROUND((expires / 1e6 - UNIX_TIMESTAMP()) / 60), value) FROM distlock_results",
		fmt.Sprint("distlock order-7 ", token, " 60 =paid"))
}

func databasesAreApart(d database) {
	locktest.Lock(d, locktest.Open(d, d.url), "job")
	locktest.UnlockAtClose(locktest.Succeeds(locktest.Open(d, newDatabase(d.T, d.server).url).Mutex("job").TryLock(d.Context()))(d))
}

func lazyLockerPingsAndShowsLabels(d database) {
	_ = locktest.OpenFails(d, d.url+"&connect=lazy&max_conns=0", "max_conns")
	locker := locktest.Open(d, d.url+"&connect=lazy")
	d.expect("SELECT COUNT(*) FROM information_schema.tables WHERE table_schema = DATABASE()", "0")
	assumed := locker.Guarantees()
	locktest.Must(d, locker.Ping(d.Context()))
	if assumed != locker.Guarantees() {
		d.Errorf("the guarantees were %+v, and are %+v", assumed, locker.Guarantees())
	}
	locktest.UnlockAtClose(locktest.Succeeds(locker.Mutex("job", distlock.WithLabel("holder")).Lock(d.Context()))(d))
	if line := locktest.Succeeds(locker.Inspect(d.Context(), "job"))(d); line.Holders[0].Owner != "holder" {
		d.Errorf("the label does not show: %+v", line)
	}
}

func plainSQLSharesRows(d database) {
	locker, plain := locktest.Open(d, d.url+"&mode=row"), d.plainSession()
	const lockRow = "START TRANSACTION; SELECT * FROM distlock_rows WHERE lock_key = " + jobKey + " FOR UPDATE NOWAIT"
	d.exec("INSERT INTO distlock_rows VALUES (" + jobKey + ")")
	locktest.Must(d, plain(lockRow))
	locktest.Refused(d, locker, "job")
	waiter := locktest.Start(d.Context(), locker, "job")
	locktest.Lasts(d, locktest.Lock(d, locker, "meanwhile"), time.Second)
	if len(waiter) > 0 {
		d.Fatalf("the waiter stopped waiting: %+v", <-waiter)
	}
	locktest.Must(d, locker.RaiseTokens(d.Context(), farAhead))
	drawn := d.value("SELECT latest FROM distlock_sequence")
	locktest.Eventually(d, "the waiter has drawn again", func() bool { return d.value("SELECT latest FROM distlock_sequence") != drawn })
	locktest.Must(d, plain("COMMIT"))
	lease := locktest.Granted(d, waiter, 3*time.Second)
	d.expectJustAbove(lease.Token(), farAhead)
	if err := plain(lockRow); err == nil || !strings.Contains(err.Error(), "1205") {
		d.Errorf("plain SQL on a held row: %v", err)
	}
	locktest.Must(d, lease.Unlock(d.Context()))
	locktest.Must(d, plain(lockRow))
}

func emptyPrefixSharesNamedLocks(d database) {
	locker, plain := locktest.Open(d, d.url+"&prefix="), d.plainSession()
	locktest.Must(d, locker.Ping(d.Context()))
	name := d.name + " o'é"
	quoted := "'" + strings.ReplaceAll(name, "'", "''") + "'"
	locktest.Must(d, plain("DO GET_LOCK("+quoted+", 0)"))
	locktest.Refused(d, locker, name)
	holder := locktest.Succeeds(locker.Inspect(d.Context(), name))(d).Holders[0]
	advice := "KILL " + d.value("SELECT IS_USED_LOCK("+quoted+")")
	if err := locker.Break(d.Context(), holder); !holder.Foreign || !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), advice) {
		d.Errorf("Break of %+v: %v", holder, err)
	}
	waiter := locktest.Start(d.Context(), locker, name)
	locktest.Eventually(d, "it queues", func() bool { return d.waiters() == 1 })
	locktest.Must(d, plain("DO RELEASE_LOCK("+quoted+")"))
	locktest.Granted(d, waiter, locktest.Timeout)
	d.expect("SELECT GET_LOCK("+quoted+", 0)", "0")

	locktest.Cycle(d, locker, strings.Repeat("锁", 64))
	for _, invalid := range []string{strings.Repeat("n", 65), "a\x00b", "\xff", "🔒"} {
		if _, err := locker.Mutex(invalid).Lock(d.Context()); !errors.Is(err, distlock.ErrInvalidName) {
			d.Errorf("%q: %v", invalid, err)
		}
	}
}

// There are more locks than one batch takes, and than one page of a list has.
func manyLocksShareOneConnection(d database) {
	const locks = 600
	locker := locktest.Open(d, d.url+"&max_conns=1")
	var waiters []<-chan locktest.Outcome
	for i := range locks {
		waiters = append(waiters, locktest.Start(d.Context(), locker, fmt.Sprint("job-", i)))
	}
	var leases []*distlock.Lease
	for _, waiter := range waiters {
		leases = append(leases, locktest.Granted(d, waiter, locktest.Timeout))
	}
	d.expect(`SELECT COUNT(DISTINCT IS_USED_LOCK(SHA2(CONCAT_WS(0x00, 'lock', DATABASE(), 'distlock', SUBSTRING(lock_key, 15)), 256))) FROM distlock_leases`, "1")
	listed := 0
	for line, err := range locker.List(d.Context(), "job-") {
		if listed++; err != nil || line.Holders[0].OtherLocks != 0 {
			d.Fatalf("%+v, %v", line, err)
		}
	}
	if listed != locks {
		d.Errorf("%d were listed", listed)
	}
	for _, lease := range leases {
		locktest.Must(d, lease.Unlock(d.Context()))
	}
}

func rowCapNeverDeadlocks(d database) {
	locktest.AtItsCap(d, locktest.Open(d, d.url+"&mode=row&max_conns=2"))
}
