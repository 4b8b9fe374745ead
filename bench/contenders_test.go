package bench

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"log"
	"math"
	"testing"
	"time"

	bsm "github.com/bsm/redislock"
	"github.com/go-redsync/redsync/v4"
	"github.com/go-redsync/redsync/v4/redis/goredis/v9"
	"github.com/go-sql-driver/mysql"
	"github.com/go-zookeeper/zk"
	"github.com/jackc/pgx/v5"
	"github.com/redis/go-redis/v9"
	"github.com/redis/rueidis"
	"github.com/redis/rueidis/rueidislock"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.uber.org/zap"

	"github.com/distlock/distlock"
	_ "github.com/distlock/distlock/all"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

const (
	ttl = 30 * time.Second
	// retry is the pause of the peers that poll. Their defaults are 50 times slower.
	retry = time.Millisecond
)

// A cycle takes a lock, calls work, and releases the lock.
type cycle func(ctx context.Context, work func()) error

// A client is one copy of a service. It gives each goroutine its cycle on the lock of that number.
type client func(lock int) cycle

// A contender connects to a server. What it opens is closed with t.
type contender struct {
	name    string
	connect func(t testing.TB, address string) client
}

// A store is a server and those who lock on it.
type store struct {
	name  string
	start func(testing.TB) *testserver.Server
	url   func(address string) string
	peers []contender
	// floor makes two bare round trips, which are writes where a lock has to be.
	floor contender
	// bare, on a SQL server, is the server's own lock. It is less safe than a peer, and is shown for reference.
	bare contender
}

var stores = []store{
	{
		"Redis", func(t testing.TB) *testserver.Server { return testserver.Redis(t) },
		func(address string) string { return "redis://" + address },
		[]contender{{"redsync", connectRedsync}, {"bsm/redislock", connectBSM}, {"rueidislock", connectRueidis}}, contender{floorName, redisFloor}, contender{},
	},
	{
		"etcd", func(t testing.TB) *testserver.Server { return testserver.Etcd(t) },
		func(address string) string { return "etcd://" + address },
		[]contender{{"concurrency", connectConcurrency}}, contender{floorName, etcdFloor}, contender{},
	},
	{
		"ZooKeeper", func(t testing.TB) *testserver.Server { return testserver.ZooKeeper(t, "forceSync=yes") },
		func(address string) string { return "zk://" + address },
		[]contender{{"zk.Lock", connectZKLock}}, contender{floorName, zooKeeperFloor}, contender{},
	},
	onPostgres("advisory", contender{"pg_advisory_lock", pinned(advisoryCycle)}),
	onPostgres("row", contender{"FOR UPDATE", pinned(rowCycle)}),
	onPostgres("lease", contender{"pg_advisory_lock", pinned(advisoryCycle)}),
	onMySQL("named", contender{"GET_LOCK", statements("DO GET_LOCK('%s', 3600)", "DO RELEASE_LOCK('%s')")}),
	onMySQL("row", contender{"FOR UPDATE", statements("BEGIN; SELECT 1 INTO @one FROM locks WHERE id = '%s' FOR UPDATE", "ROLLBACK -- %s")}),
	onMySQL("lease", contender{"GET_LOCK", statements("DO GET_LOCK('%s', 3600)", "DO RELEASE_LOCK('%s')")}),
}

func onPostgres(mode string, bare contender) store {
	url := func(address string) string { return testserver.PostgresURL(address) + "&max_conns=64&mode=" + mode }
	return store{"Postgres " + mode, startPostgres, url, []contender{{"lease row", pinned(leaseCycle)}}, contender{floorName, pinned(pingCycle)}, bare}
}

func onMySQL(mode string, bare contender) store {
	url := func(address string) string { return testserver.MySQLURL(address) + "&max_conns=64&mode=" + mode }
	return store{"MySQL " + mode, startMySQL, url, []contender{{"lease row", pinnedMySQL(mySQLLeaseCycle)}}, contender{floorName, statements("DO '%s'", "DO '%s'")}, bare}
}

const ourName, floorName = "distlock", "two round trips"

func lockName(lock int) string {
	return "lock-" + string(rune('A'+lock/26)) + string(rune('A'+lock%26))
}

func (s store) ours() contender {
	return contender{ourName, func(t testing.TB, address string) client {
		locker := locktest.Open(t, s.url(address), distlock.WithTTL(ttl))
		return func(lock int) cycle {
			mutex := locker.Mutex(lockName(lock))
			return func(ctx context.Context, work func()) error {
				lease, err := mutex.Lock(ctx)
				if err != nil {
					return err
				}
				work()
				return lease.Unlock(ctx)
			}
		}
	}}
}

func redisClient(t testing.TB, address string) *redis.Client {
	client := redis.NewClient(&redis.Options{Addr: address, PoolSize: 64})
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func connectRedsync(t testing.TB, address string) client {
	locks := redsync.New(goredis.NewPool(redisClient(t, address)))
	return func(lock int) cycle {
		mutex := locks.NewMutex("redsync:"+lockName(lock), redsync.WithExpiry(ttl), redsync.WithTries(math.MaxInt), redsync.WithRetryDelay(retry))
		return func(ctx context.Context, work func()) error {
			if err := mutex.LockContext(ctx); err != nil {
				return err
			}
			work()
			_, err := mutex.UnlockContext(ctx)
			return err
		}
	}
}

func connectBSM(t testing.TB, address string) client {
	locks, options := bsm.New(redisClient(t, address)), &bsm.Options{RetryStrategy: bsm.LinearBackoff(retry)}
	return func(lock int) cycle {
		name := "bsm:" + lockName(lock)
		return func(ctx context.Context, work func()) error {
			held, err := locks.Obtain(ctx, name, ttl, options)
			if err != nil {
				return err
			}
			work()
			return held.Release(ctx)
		}
	}
}

func connectRueidis(t testing.TB, address string) client {
	locks := locktest.Succeeds(rueidislock.NewLocker(rueidislock.LockerOption{
		ClientOption: rueidis.ClientOption{InitAddress: []string{address}, ForceSingleClient: true},
		KeyMajority:  1, KeyValidity: ttl, NoLoopTracking: true, TryNextAfter: 5 * time.Second,
	}))(t)
	t.Cleanup(locks.Close)
	return func(lock int) cycle {
		name := lockName(lock)
		return func(ctx context.Context, work func()) error {
			_, release, err := locks.WithContext(ctx, name)
			if err != nil {
				return err
			}
			work()
			release()
			return nil
		}
	}
}

func redisFloor(t testing.TB, address string) client {
	conn := redisClient(t, address)
	return func(int) cycle {
		return func(ctx context.Context, work func()) error {
			defer work()
			return errors.Join(conn.Ping(ctx).Err(), conn.Ping(ctx).Err())
		}
	}
}

func etcdClient(t testing.TB, address string) *clientv3.Client {
	conn := locktest.Succeeds(clientv3.New(clientv3.Config{Endpoints: []string{address}, Logger: zap.NewNop()}))(t)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func connectConcurrency(t testing.TB, address string) client {
	conn := etcdClient(t, address)
	return func(lock int) cycle {
		// Two mutexes on one session would both hold.
		session := locktest.Succeeds(concurrency.NewSession(conn, concurrency.WithTTL(int(ttl.Seconds()))))(t)
		t.Cleanup(func() { _ = session.Close() })
		mutex := concurrency.NewMutex(session, "/peer/"+lockName(lock))
		return func(ctx context.Context, work func()) error {
			if err := mutex.Lock(ctx); err != nil {
				return err
			}
			work()
			return mutex.Unlock(ctx)
		}
	}
}

func etcdFloor(t testing.TB, address string) client {
	conn := etcdClient(t, address)
	return func(int) cycle {
		return func(ctx context.Context, work func()) error {
			_, putErr := conn.Put(ctx, "floor", "")
			work()
			_, deleteErr := conn.Delete(ctx, "floor")
			return errors.Join(putErr, deleteErr)
		}
	}
}

func zooKeeperClient(t testing.TB, address string) *zk.Conn {
	conn, _, err := zk.Connect([]string{address}, ttl, zk.WithLogger(log.New(io.Discard, "", 0)))
	locktest.Must(t, err)
	t.Cleanup(conn.Close)
	return conn
}

func connectZKLock(t testing.TB, address string) client {
	conn := zooKeeperClient(t, address)
	return func(lock int) cycle {
		mutex := zk.NewLock(conn, "/peer/"+lockName(lock), zk.WorldACL(zk.PermAll))
		return func(_ context.Context, work func()) error {
			if err := mutex.Lock(); err != nil {
				return err
			}
			work()
			return mutex.Unlock()
		}
	}
}

func zooKeeperFloor(t testing.TB, address string) client {
	conn := zooKeeperClient(t, address)
	return func(int) cycle {
		return func(_ context.Context, work func()) error {
			_, err := conn.Create("/floor", nil, zk.FlagEphemeral, zk.WorldACL(zk.PermAll))
			work()
			return errors.Join(err, conn.Delete("/floor", -1))
		}
	}
}

func startPostgres(t testing.TB) *testserver.Server {
	server := testserver.Postgres(t, "max_locks_per_transaction=128")
	pool := testserver.PostgresPool(t, server)
	defer pool.Close()
	locktest.Succeeds(pool.Exec(context.Background(), `CREATE TABLE locks (id int PRIMARY KEY); INSERT INTO locks SELECT generate_series(0, 63);
		CREATE TABLE leases (id int PRIMARY KEY, owner bigint NOT NULL, expires timestamptz NOT NULL); CREATE SEQUENCE tokens`))(t)
	return server
}

// pinned gives each goroutine a connection of its own.
func pinned(run func(ctx context.Context, conn *pgx.Conn, lock int, work func()) error) func(testing.TB, string) client {
	return func(t testing.TB, address string) client {
		return func(lock int) cycle {
			conn := locktest.Succeeds(pgx.Connect(context.Background(), testserver.PostgresURL(address)))(t)
			t.Cleanup(func() { _ = conn.Close(context.Background()) })
			return func(ctx context.Context, work func()) error { return run(ctx, conn, lock, work) }
		}
	}
}

func advisoryCycle(ctx context.Context, conn *pgx.Conn, lock int, work func()) error {
	if _, err := conn.Exec(ctx, "SELECT pg_advisory_lock($1)", lock); err != nil {
		return err
	}
	work()
	_, err := conn.Exec(ctx, "SELECT pg_advisory_unlock($1)", lock)
	return err
}

// rowCycle is the fastest form: the row exists, BEGIN shares a round trip, and nothing waits for the disk.
func rowCycle(ctx context.Context, conn *pgx.Conn, lock int, work func()) error {
	var batch pgx.Batch
	batch.Queue("BEGIN")
	batch.Queue("SELECT FROM locks WHERE id = $1 FOR UPDATE", lock)
	if err := conn.SendBatch(ctx, &batch).Close(); err != nil {
		return err
	}
	work()
	_, err := conn.Exec(ctx, "ROLLBACK")
	return err
}

// leaseCycle inserts a row, or takes over an expired one, and then deletes it. It has a token, and no queue.
func leaseCycle(ctx context.Context, conn *pgx.Conn, lock int, work func()) error {
	var token int64
	for {
		err := conn.QueryRow(ctx, `INSERT INTO leases VALUES ($1, nextval('tokens'), now() + interval '30 s')
			ON CONFLICT (id) DO UPDATE SET owner = excluded.owner, expires = excluded.expires WHERE leases.expires < now() RETURNING owner`, lock).Scan(&token)
		if err == nil {
			break
		} else if !errors.Is(err, pgx.ErrNoRows) {
			return err
		}
		time.Sleep(retry)
	}
	work()
	_, err := conn.Exec(ctx, "DELETE FROM leases WHERE id = $1 AND owner = $2", lock, token)
	return err
}

func pingCycle(ctx context.Context, conn *pgx.Conn, _ int, work func()) error {
	defer work()
	return errors.Join(conn.Ping(ctx), conn.Ping(ctx))
}

func startMySQL(t testing.TB) *testserver.Server {
	server := testserver.MySQL(t)
	admin := testserver.MySQLDB(t, server)
	locktest.Succeeds(admin.Exec(`CREATE TABLE leases (token BIGINT AUTO_INCREMENT UNIQUE, id VARBINARY(16) PRIMARY KEY, expires DATETIME(6) NOT NULL)`))(t)
	locktest.Succeeds(admin.Exec(`CREATE TABLE locks (id VARBINARY(16) PRIMARY KEY)`))(t)
	for lock := range 64 {
		locktest.Succeeds(admin.Exec(`INSERT INTO locks VALUES (?)`, lockName(lock)))(t)
	}
	return server
}

// pinnedMySQL gives each goroutine a connection of its own.
func pinnedMySQL(run func(ctx context.Context, conn *sql.Conn, name string, work func()) error) func(testing.TB, string) client {
	return func(t testing.TB, address string) client {
		config := testserver.MySQLConfig(address)
		config.MultiStatements = true
		db := sql.OpenDB(locktest.Succeeds(mysql.NewConnector(config))(t))
		t.Cleanup(func() { _ = db.Close() })
		return func(number int) cycle {
			conn, name := locktest.Succeeds(db.Conn(context.Background()))(t), lockName(number)
			t.Cleanup(func() { _ = conn.Close() })
			return func(ctx context.Context, work func()) error { return run(ctx, conn, name, work) }
		}
	}
}

// statements runs two statements that take the lock's name.
func statements(lock, unlock string) func(testing.TB, string) client {
	return pinnedMySQL(func(ctx context.Context, conn *sql.Conn, name string, work func()) error {
		if _, err := conn.ExecContext(ctx, fmt.Sprintf(lock, name)); err != nil {
			return err
		}
		work()
		_, err := conn.ExecContext(ctx, fmt.Sprintf(unlock, name))
		return err
	})
}

// mySQLLeaseCycle is like leaseCycle. Its token is the row's new number.
func mySQLLeaseCycle(ctx context.Context, conn *sql.Conn, name string, work func()) error {
	exec := func(format string, arguments ...any) (token int64, _ error) {
		for {
			result, err := conn.ExecContext(ctx, fmt.Sprintf(format, arguments...))
			if refusal, ok := errors.AsType[*mysql.MySQLError](err); ok && refusal.Number == 1213 { // a deadlock
				continue
			} else if err != nil {
				return 0, err
			}
			return result.LastInsertId()
		}
	}
	for {
		token, err := exec(`INSERT IGNORE INTO leases VALUES (NULL, '%s', NOW(6) + INTERVAL 30 SECOND)`, name)
		if token != 0 {
			work()
			_, err = exec(`DELETE FROM leases WHERE id = '%s' AND token = %d`, name, token)
			return err
		} else if err == nil {
			_, err = exec(`DELETE FROM leases WHERE id = '%s' AND expires < NOW(6)`, name)
		}
		if err != nil {
			return err
		}
		time.Sleep(retry)
	}
}
