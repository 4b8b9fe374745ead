package pglock_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/pglock"
)

func TestEncodingsAndSettingsChangeNothing(t *testing.T) {
	t.Parallel()
	server := testserver.PostgresPrimary(t, "bytea_output=escape", "DateStyle=German", "IntervalStyle=sql_standard", "extra_float_digits=-15",
		"standard_conforming_strings=off", "backslash_quote=off", "default_transaction_isolation=serializable", "synchronous_commit=off",
		"array_nulls=off", "transform_null_equals=on", "quote_all_identifiers=on", "client_min_messages=debug1", "timezone=Asia/Kathmandu")
	admin, url := testserver.PostgresPool(t, server), testserver.PostgresURL(server.Address)
	const owner, text = "Zoë 日本 🔒 \\ '", "é日\\x00'\xff\x00"
	works := func(t *testing.T, open func(...distlock.Option) *distlock.Locker) {
		locker := open(distlock.WithOwner(owner), distlock.WithPrefix(t.Name()+text))
		lease := locktest.Lock(t, locker, text)
		locktest.Eventually(t, "the owner shows", func() bool {
			line := inspect(t, locker, text)
			return len(line.Holders) == 1 && line.Holders[0].Owner == owner
		})
		if listed := names(t, locker); !slices.Equal(listed, []string{text}) {
			t.Errorf("listed %q", listed)
		}
		locktest.Must(t, lease.Unlock(t.Context()))
		locktest.Must(t, locktest.Succeeds(locker.Semaphore(text, 2).Lock(t.Context()))(t).Unlock(t.Context()))
		gives(t, locker, text, text, text)
		gives(t, locker, text, "again", text)
	}
	byURL := func(t *testing.T, url string) {
		works(t, func(options ...distlock.Option) *distlock.Locker { return locktest.Open(t, url, options...) })
	}
	for _, encoding := range []string{"LATIN1", "SQL_ASCII", "EUC_JP"} {
		exec(t, admin, fmt.Sprintf(`CREATE DATABASE "%s" ENCODING '%[1]s' TEMPLATE template0`, encoding))
		t.Run(encoding, func(t *testing.T) { inBothModes(t, url+"&dbname="+encoding, byURL) })
	}
	t.Run("Pooled", func(t *testing.T) {
		byURL(t, testserver.PostgresURL(testserver.PgBouncer(t, server, "transaction", 5).Address)+"&mode=row")
	})
	t.Run("OwnPool", func(t *testing.T) {
		config := locktest.Succeeds(pgxpool.ParseConfig(url + "&client_encoding=WIN1251&default_query_exec_mode=simple_protocol"))(t)
		config.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
			_, err := conn.PgConn().Exec(ctx, "SET client_encoding = SJIS; SET default_transaction_isolation = 'repeatable read'").ReadAll()
			return err
		}
		pool := locktest.Succeeds(pgxpool.NewWithConfig(t.Context(), config))(t)
		defer pool.Close()
		works(t, func(options ...distlock.Option) *distlock.Locker {
			locker := locktest.Succeeds(pglock.New(t.Context(), pool, options...))(t)
			t.Cleanup(func() { _ = locker.Close() })
			return locker
		})
	})
}

func TestRolesWithASchemaEach(t *testing.T) {
	t.Parallel()
	server := testserver.Postgres(t)
	admin, url := testserver.PostgresPool(t, server), testserver.PostgresURL(server.Address)+"&password=pw&user="
	for _, role := range []string{"billing", "shipping", "operator"} {
		exec(t, admin, fmt.Sprintf("CREATE ROLE %s LOGIN PASSWORD 'pw'; CREATE SCHEMA AUTHORIZATION %[1]s", role))
	}
	const schemas = "SELECT DISTINCT relnamespace::regnamespace::text FROM pg_class WHERE relname LIKE 'distlock%' ORDER BY 1"
	names(t, locktest.Open(t, url+"operator", locktest.InspectOnly))
	shows(t, admin, schemas, "")

	locktest.Lock(t, locktest.Open(t, url+"billing"), "job")
	for _, options := range [][]distlock.Option{nil, {locktest.InspectOnly}, {pglock.WithLeases()}} {
		if _, err := distlock.Open(t.Context(), url+"shipping", options...); err == nil || !strings.Contains(err.Error(), "these schemas: billing.") {
			t.Errorf("a role that would get tables of its own: %v", err)
		}
	}
	// A missing table does not start a set in an earlier schema.
	gives(t, locktest.Open(t, url+"billing"), "report", "first", "first")
	exec(t, admin, "DROP TABLE billing.distlock_rows")
	gives(t, locktest.Open(t, url+"postgres&search_path=public,billing"), "report", "again", "first")
	shows(t, admin, schemas, "billing")

	// An earlier release may have left results in a schema that comes first.
	exec(t, admin, "CREATE TABLE operator.distlock_results (LIKE billing.distlock_results)")
	_ = locktest.OpenFails(t, url+"postgres&search_path=operator,billing", "billing, operator", "search_path")

	_, advice, _ := strings.Cut(locktest.OpenFails(t, url+"shipping", "meant to be apart").Error(), "\n")
	exec(t, admin, "BEGIN; SET LOCAL search_path = shipping;"+strings.ReplaceAll(advice, "the_role", "shipping")+"COMMIT")
	gives(t, locktest.Open(t, url+"shipping"), "report", "own", "own")
}

func TestOpenCreatesNothingThatWouldBePublished(t *testing.T) {
	t.Parallel()
	server := testserver.Postgres(t, "wal_level=logical")
	admin, url := testserver.PostgresPool(t, server), testserver.PostgresURL(server.Address)
	for _, tables := range []string{"ALL TABLES", "TABLES IN SCHEMA public"} {
		exec(t, admin, "DROP PUBLICATION IF EXISTS shop; CREATE PUBLICATION shop FOR "+tables)
		_ = locktest.OpenFails(t, url, "publication", "subscriber")
		shows(t, admin, "SELECT count(*)::text FROM pg_class WHERE relname LIKE 'distlock%'", "0")
	}
	exec(t, admin, "CREATE ROLE app")
	followAdvice(t, admin, url)
	locktest.Cycle(t, locktest.Open(t, url), "job")
}
