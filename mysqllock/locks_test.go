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
		"WaitsEndOnTimeAndLeaveNoConnection": inBothModes(waitsEndOnTimeAndLeaveNoConnection),
		"IdleNoticeBehindAReplyIsAnOutage":   inBothModes(idleNoticeBehindAReplyIsAnOutage),
		"NullIsNotAGrant":                    inBothModes(nullIsNotAGrant),
		"DroppedTablesAreMadeAgain":          inBothModes(droppedTablesAreMadeAgain),
		"StoredFormat":                       inBothModes(storedFormat),
		"RaiseCoversWaiters":                 inEveryMode(raiseCoversWaiters),
		"RaisesDuringGrantsNeverLowerTokens": inEveryMode(raisesDuringGrantsNeverLowerTokens),
		"ResultIsLoadedWithItsToken":         inEveryMode(resultIsLoadedWithItsToken),
		"LazyLockerPingsAndShowsLabels":      inEveryMode(lazyLockerPingsAndShowsLabels),
		"ModesExcludeEachOther":              modesExcludeEachOther,
		"DatabasesAreApart":                  databasesAreApart,
		"PlainSQLSharesRows":                 plainSQLSharesRows,
		"EmptyPrefixSharesNamedLocks":        inBothModes(emptyPrefixSharesNamedLocks),
		"ManyLocksShareOneConnection":        manyLocksShareOneConnection,
		"RowCapNeverDeadlocks":               rowCapNeverDeadlocks,
		"WaiterPastTheCapGetsAFreeLock":      waiterPastTheCapGetsAFreeLock,
		"MetadataOfADeadLockerIsDeleted":     metadataOfADeadLockerIsDeleted,
	})
}

func serversLimitsEndNoHoldOrWait(d database) {
	lease := locktest.Lock(d, locktest.Open(d, d.url), "job")
	b, link := locktest.OpenLinked(d, d.url)
	waiter := locktest.Start(d.Context(), b, "job")
	d.awaitClaims("job", 2)
	queued := d.value("SELECT queued FROM distlock_claims WHERE sequence = 0")
	locktest.Lasts(d, lease, 5*time.Second)
	d.expect("SELECT queued FROM distlock_claims WHERE sequence = 0", queued)
	d.exec("KILL " + d.value("SELECT IS_USED_LOCK("+jobKey+")"))
	locktest.Lost(d, lease, time.Second)
	successor := locktest.Granted(d, waiter, locktest.Timeout)
	link.Cut()
	locktest.Lost(d, successor, time.Second)
}

// A noticeConn adds an error packet to the reply to the first attempt on a lock. Oracle's MySQL sends
// such a packet when it closes an idle connection, and after a partition it arrives with the last reply.
type noticeConn struct {
	net.Conn
	attempted atomic.Bool
	added     *atomic.Bool
}

func (c *noticeConn) Write(request []byte) (int, error) {
	c.attempted.Store(strings.Contains(string(request), "IS_FREE_LOCK"))
	return c.Conn.Write(request)
}

func (c *noticeConn) Read(into []byte) (int, error) {
	size, err := c.Conn.Read(into)
	if err == nil && c.attempted.Load() && !c.added.Swap(true) {
		size += copy(into[size:], "\x0d\x00\x00\x00\xff\xbf\x0f#HY000idle") // error 4031
	}
	return size, err
}

func idleNoticeBehindAReplyIsAnOutage(d database) {
	var added atomic.Bool
	locker := locktest.Open(d, d.url, func(config *driver.Config) {
		config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, network, address)
			return &noticeConn{Conn: conn, added: &added}, err
		}
	})
	if locktest.Cycle(d, locker, "job"); !added.Load() {
		d.Fatal("no reply had the notice behind it")
	}
}

// waiters counts those whom the server still has in a queue.
func (d database) waiters() int {
	return locktest.Succeeds(strconv.Atoi(d.value("SELECT COUNT(*) FROM information_schema.processlist WHERE db = DATABASE() AND command = 'Query' AND state = 'User lock'")))(d)
}

func waitsEndOnTimeAndLeaveNoConnection(d database) {
	locktest.Lock(d, locktest.Open(d, d.url), "job")
	b, began := locktest.Open(d, d.url), time.Now()
	_, err := b.Mutex("job").Lock(locktest.Within(d, 200*time.Millisecond))
	if took := time.Since(began); !errors.Is(err, context.DeadlineExceeded) || took < 200*time.Millisecond || took > 900*time.Millisecond {
		d.Errorf("after %v: %v", took, err)
	}
	for range 8 {
		ctx, cancel := context.WithCancel(d.Context())
		waiter := locktest.Start(ctx, b, "job")
		locktest.Eventually(d, "it queues", func() bool { return d.waiters() > 0 })
		cancel()
		<-waiter
		locktest.Refused(d, b, "job") // it comes after the withdrawal
		if left := d.waiters(); left != 0 {
			d.Fatalf("%d connections still wait", left)
		}
	}
}

func nullIsNotAGrant(d database) {
	lease := locktest.Lock(d, locktest.Open(d, d.url), "job")
	waiter := locktest.Start(d.Context(), locktest.Open(d, d.url), "job")
	d.awaitClaims("job", 2)
	const queued = "SELECT MAX(queued) FROM distlock_claims WHERE sequence = 0"
	first := d.value(queued)
	d.exec("KILL QUERY " + d.value("SELECT id FROM information_schema.processlist WHERE db = DATABASE() AND state = 'User lock'"))
	locktest.Eventually(d, "it queues again", func() bool { return len(waiter) > 0 || d.value(queued) != first })
	if len(waiter) > 0 {
		d.Fatalf("the waiter stopped waiting: %+v", <-waiter)
	}
	locktest.Must(d, lease.Unlock(d.Context()))
	locktest.Granted(d, waiter, locktest.Timeout)
}

func droppedTablesAreMadeAgain(d database) {
	locker := locktest.Open(d, d.url)
	earlier := locktest.Cycle(d, locker, "job")
	for _, table := range []string{"distlock_sequence", "distlock_claims", "distlock_rows"} {
		d.exec("DROP TABLE " + table)
		later := locktest.Cycle(d, locker, "job")
		if later <= earlier {
			d.Errorf("without %s, token %d came after %d", table, later, earlier)
		}
		earlier = later
	}
	locktest.Must(d, locker.Close())
	d.expect("SELECT COUNT(*) FROM distlock_claims", "0")
}

func storedFormat(d database) {
	locker := locktest.Open(d, d.url, distlock.WithOwner("billing"))
	d.expect(`SELECT GROUP_CONCAT(table_name, '.', column_name, ' ', data_type ORDER BY table_name, ordinal_position SEPARATOR ', ')
		FROM information_schema.columns WHERE table_schema = DATABASE()`,
		"distlock_claims.marker varbinary, distlock_claims.prefix varbinary, distlock_claims.name varbinary, distlock_claims.note blob, "+
			"distlock_claims.queued bigint, distlock_claims.sequence bigint, "+
			"distlock_results.prefix varbinary, distlock_results.name varbinary, distlock_results.token bigint, "+
			"distlock_results.expires bigint, distlock_results.value mediumblob, "+
			"distlock_rows.lock_key varbinary, distlock_sequence.id tinyint, distlock_sequence.latest bigint")

	lease := locktest.Lock(d, locker, "job")
	holder, sequence := d.value("SELECT IS_USED_LOCK("+jobKey+")"), fmt.Sprint(lease.Token()/64)
	d.expect("SELECT IS_USED_LOCK('distlock-session-"+holder+"') = "+holder, "1")
	d.expect("SELECT CONCAT_WS(' ', id, latest, ABS(latest / 1e6 - UNIX_TIMESTAMP()) < 60) FROM distlock_sequence", "1 "+sequence+" 1")
	d.expect(`SELECT CONCAT_WS(' ', marker REGEXP '^distlock-claim-[a-z2-7]{26}$', IS_USED_LOCK(marker), prefix, name, sequence, ABS(queued / 1e6 - UNIX_TIMESTAMP()) < 60,
		note LIKE '{"v":1,"owner":"billing","host":"%","pid":%,"mode":"exclusive","since":%}') FROM distlock_claims`,
		"1 "+holder+" distlock job "+sequence+" 1 1")
	rows := map[bool]string{false: "0", true: "1"}[strings.HasSuffix(d.url, "row")]
	d.expect("SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED; SELECT COUNT(*) FROM distlock_rows WHERE lock_key = "+jobKey, rows)

	var token int64
	locktest.Succeeds(once.Do(d.Context(), locker, "order-7", time.Hour, func(context.Context) ([]byte, error) {
		d.expect(`SELECT IS_USED_LOCK(SHA2(CONCAT_WS(0x00, 'once', DATABASE(), 'distlock', 'order-7'), 256)) = IS_USED_LOCK(marker)
			FROM distlock_claims WHERE name = ''`, "1")
		token = 64 * locktest.Succeeds(strconv.ParseInt(d.value("SELECT latest FROM distlock_sequence"), 10, 64))(d)
		return []byte("paid"), nil
	}))(d)
	d.expect("SELECT CONCAT_WS(' ', prefix, name, token, ROUND((expires / 1e6 - UNIX_TIMESTAMP()) / 60), value) FROM distlock_results",
		fmt.Sprint("distlock order-7 ", token, " 60 =paid"))
}

func modesExcludeEachOther(d database) {
	locktest.Contend(d, []*distlock.Locker{locktest.Open(d, d.url), locktest.Open(d, d.url+"&mode=row"), locktest.Open(d, d.url+"&max_conns=1")}, "job", 20)
}

func databasesAreApart(d database) {
	locktest.Lock(d, locktest.Open(d, d.url), "job")
	locktest.Succeeds(locktest.Open(d, newDatabase(d.T, d.server).url).Mutex("job").TryLock(d.Context()))(d)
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
	locktest.Succeeds(locker.Mutex("job", distlock.WithLabel("holder")).Lock(d.Context()))(d)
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
	locker := locktest.Open(d, d.url+"&max_conns=1&ttl=10s")
	var waiters []<-chan locktest.Outcome
	for i := range locks {
		waiters = append(waiters, locktest.Start(d.Context(), locker, fmt.Sprint("job-", i)))
	}
	var leases []*distlock.Lease
	for _, waiter := range waiters {
		leases = append(leases, locktest.Granted(d, waiter, locktest.Timeout))
	}
	d.expect("SELECT CONCAT_WS(' ', COUNT(DISTINCT IS_USED_LOCK(marker)), COUNT(DISTINCT sequence) < COUNT(*) / 2) FROM distlock_claims", "1 1")
	listed := 0
	for line, err := range locker.List(d.Context(), "job-") {
		if listed++; err != nil || line.Holders[0].OtherLocks != locks-1 {
			d.Fatalf("%+v, %v", line, err)
		}
	}
	if listed != locks {
		d.Errorf("%d were listed", listed)
	}
	for _, lease := range leases {
		locktest.Must(d, lease.Unlock(d.Context()))
	}
	locktest.Eventually(d, "their owner metadata is deleted", func() bool { return d.value("SELECT COUNT(*) FROM distlock_claims") == "0" })
}

func rowCapNeverDeadlocks(d database) {
	locktest.AtItsCap(d, locktest.Open(d, d.url+"&mode=row&max_conns=2"))
}

func waiterPastTheCapGetsAFreeLock(d database) {
	holder, capped := locktest.Open(d, d.url), locktest.Open(d, d.url+"&max_conns=2")
	locktest.Lock(d, holder, "slow")
	quick := locktest.Lock(d, holder, "quick")
	locktest.Start(d.Context(), capped, "slow")
	d.awaitClaims("slow", 2)
	outer := locktest.Lock(d, capped, "outer")
	waiter := locktest.Start(outer.Context(), capped, "quick") // a holder is neither refused nor delayed because of waiters
	if locktest.Lasts(d, quick, 500*time.Millisecond); d.waiters() != 1 {
		d.Errorf("%d connections wait", d.waiters())
	}
	locktest.Must(d, quick.Unlock(d.Context()))
	locktest.Granted(d, waiter, locktest.Timeout/10)
}

func metadataOfADeadLockerIsDeleted(d database) {
	dead, link := locktest.OpenLinked(d, d.url)
	locktest.Lock(d, dead, "job")
	link.Cut()
	d.awaitClaims("job", 0)
	d.expect("SELECT COUNT(*) FROM distlock_claims", "1")
	next := locktest.Open(d, d.url)
	for line, err := range next.List(d.Context(), "") {
		d.Errorf("a past claim is listed: %+v, %v", line, err)
	}
	locktest.Must(d, next.Close())
	d.expect("SELECT COUNT(*) FROM distlock_claims", "0")
}
