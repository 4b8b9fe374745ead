package pglock_test

import (
	"context"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/once"
)

// shows waits until the rows of a query, a line each, match a pattern.
func shows(t *testing.T, admin *pgxpool.Pool, sql, pattern string) {
	t.Helper()
	var got string
	defer func() {
		if t.Failed() {
			t.Logf("got:\n%s", got)
		}
	}()
	locktest.Eventually(t, pattern, func() bool {
		rows, _ := admin.Query(t.Context(), sql)
		got = strings.Join(locktest.Succeeds(pgx.CollectRows(rows, pgx.RowTo[string]))(t), "\n")
		return regexp.MustCompile("^" + pattern + "$").MatchString(got)
	})
}

func TestStoredFormat(t *testing.T) {
	t.Parallel()
	server := testserver.Postgres(t)
	admin, url := testserver.PostgresPool(t, server), testserver.PostgresURL(server.Address)
	const (
		name = "nightly-report"
		key  = 1574344330468912911
		// Every lock but the marks, which are random.
		locks = `SELECT concat_ws(' ', mode, CASE objsubid WHEN 1 THEN (classid::bigint << 32 | objid::bigint)::text ELSE classid::int || ',' || objid::int END)
			FROM pg_locks WHERE locktype = 'advisory' AND granted AND classid <> 1668246896 ORDER BY 1`
	)
	page := locktest.Succeeds(os.ReadFile("../docs/formats.md"))(t)
	if documented := number(t, admin, string(regexp.MustCompile("(?s)## Postgres.*?```sql\n(.*?)```").FindSubmatch(page)[1])); documented != key {
		t.Errorf("the SQL in the docs gives %d", documented)
	}
	const records = `SELECT encode(key || ' ' || value, 'escape') FROM distlock_leases WHERE position(decode('0a', 'hex') IN value) > 0`
	const entry = ` 1 [A-Z2-7]{13} \d+\n[0-9a-f]{32}\.[0-9a-f]{12} \d{16} `
	inBothModes(t, url, func(t *testing.T, url string) {
		locker := locktest.Open(t, url)
		lease := locktest.Lock(t, locker, name)
		drawn := lease.Token() / 64
		// A new connection draws a few numbers too.
		if later := number(t, admin, "SELECT last_value FROM distlock_tokens") - drawn; lease.Token()%64 != 0 || later < 0 || later > 10 {
			t.Errorf("token %d, and the sequence is %d further", lease.Token(), later)
		}
		shows(t, admin, locks, "ExclusiveLock 1574344330468912911")
		shows(t, admin, records, "distlock/lock/"+name+entry+fmt.Sprintf(`x \{.*,"sequence":%d,"held":\d{13}\}`, drawn))
		locktest.Must(t, lease.Unlock(t.Context()))

		lease = locktest.Succeeds(locker.RWMutex(name).RLock(t.Context()))(t)
		shows(t, admin, locks, "ShareLock 1574344330468912911")
		locktest.Must(t, lease.Unlock(t.Context()))

		lease = locktest.Succeeds(locker.Semaphore(name, 3).Lock(t.Context()))(t)
		shows(t, admin, locks, "ShareLock 1574344330468912911\nShareLock 1706836926,-876613873\nShareLock 1924679094,-876613873")
		shows(t, admin, records, "distlock/lock/"+name+entry+"s3 "+harness.PermitPattern)
		locktest.Must(t, lease.Unlock(t.Context()))

		locktest.Succeeds(once.Do(t.Context(), locker, name, time.Hour, func(context.Context) ([]byte, error) {
			shows(t, admin, locks, "ExclusiveLock -6491664960558629620")
			shows(t, admin, records, "distlock/once/"+name+entry+"x .*")
			return []byte("sent"), nil
		}))(t)
		shows(t, admin, `SELECT concat_ws(' ', encode(prefix, 'escape'), encode(key, 'escape'), token / 64 - `+fmt.Sprint(drawn)+` BETWEEN 1 AND 20, ceil(extract(epoch FROM expires - now()) / 60), encode(value, 'escape'))
			FROM distlock_results`, "distlock nightly-report t 60 =sent")
		exec(t, admin, "DELETE FROM distlock_results")
	})
	shows(t, admin, `SELECT concat_ws(' ', relname, relkind, relpersistence, string_agg(attname || ' ' || atttypid::regtype, ', ' ORDER BY attnum) FILTER (WHERE relkind <> 'S'))
		FROM pg_class JOIN pg_attribute ON attrelid = oid WHERE relname LIKE 'distlock%' AND attnum > 0 GROUP BY relname, relkind, relpersistence ORDER BY relname`,
		`distlock_ceiling r p id integer, ceiling bigint
distlock_ceiling_pkey i p id integer
distlock_epoch r u id integer, epoch uuid
distlock_epoch_pkey i u id integer
distlock_flush S p
distlock_leases r p key bytea, version bigint, value bytea
distlock_leases_pkey i p key bytea
distlock_live r u id integer, ceiling bigint
distlock_live_pkey i u id integer
distlock_results r p prefix bytea, key bytea, token bigint, expires timestamp with time zone, value bytea
distlock_results_expires i p expires timestamp with time zone
distlock_results_pkey i p prefix bytea, key bytea
distlock_rows r p key bigint
distlock_rows_pkey i p key bigint
distlock_tokens S p`)
}
