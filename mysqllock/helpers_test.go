package mysqllock_test

import (
	"context"
	"database/sql"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/go-sql-driver/mysql"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/once"
)

// A database is the store of one test, with a pool of superuser connections to it.
type database struct {
	*testing.T
	server    *testserver.Server
	name, url string
	admin     *sql.DB
}

func newDatabase(t *testing.T, server *testserver.Server) database {
	return createDatabase(t, server, strings.ToLower(t.Name()[strings.LastIndexByte(t.Name(), '/')+1:])+"_"+testserver.UnusedPort(t))
}

func createDatabase(t *testing.T, server *testserver.Server, name string) database {
	locktest.Succeeds(testserver.MySQLDB(t, server).Exec("CREATE DATABASE " + name))(t)
	config := testserver.MySQLConfig(server.Address)
	config.DBName, config.MultiStatements, config.Params = name, true, map[string]string{"wait_timeout": "600", "max_statement_time": "0"}
	admin := sql.OpenDB(locktest.Succeeds(mysql.NewConnector(config))(t))
	t.Cleanup(func() { _ = admin.Close() })
	return database{t, server, name, "mysql://root@" + server.Address + "/" + name + "?tls=false", admin}
}

// concurrently gives each test its own database on one shared server, because starting a server is slow.
func concurrently(t *testing.T, server *testserver.Server, tests map[string]func(database)) {
	var running sync.WaitGroup
	defer running.Wait()
	for name, test := range tests {
		running.Go(func() { t.Run(name, func(t *testing.T) { test(newDatabase(t, server)) }) })
	}
}

func inBothModes(test func(database)) func(database) { return inModes(test, "named", "row") }

func inEveryMode(test func(database)) func(database) { return inModes(test, "named", "row", "lease") }

func inModes(test func(database), modes ...string) func(database) {
	return func(d database) {
		tests := map[string]func(database){}
		for _, mode := range modes {
			tests[mode] = func(d database) { d.url += "&mode=" + mode; test(d) }
		}
		concurrently(d.T, d.server, tests)
	}
}

func (d database) exec(script string) {
	d.Helper()
	locktest.Succeeds(d.admin.ExecContext(d.Context(), script))(d)
}

// value returns the one value that a query gives.
func (d database) value(query string) string {
	d.Helper()
	var value sql.NullString
	locktest.Must(d, d.admin.QueryRowContext(d.Context(), query).Scan(&value))
	if !value.Valid {
		return "NULL"
	}
	return value.String
}

func (d database) expect(query, want string) {
	d.Helper()
	if got := d.value(query); got != want {
		d.Errorf("%s\ngives %q, want %q", query, got, want)
	}
}

func (d database) awaitClaims(name string, want int) {
	d.Helper()
	locktest.Claims(d, harness.MySQL(d.url, d.admin).Claims, name, want)
}

// once returns the result of key, which is offered unless the key has one.
func (d database) once(locker *distlock.Locker, key, offered string) string {
	d.Helper()
	return string(locktest.Succeeds(once.Do(locktest.Within(d, locktest.Timeout), locker, key, time.Hour,
		func(context.Context) ([]byte, error) { return []byte(offered), nil }))(d))
}

// plainSession returns a connection that keeps its state.
func (d database) plainSession() func(statement string) error {
	conn := locktest.Succeeds(d.admin.Conn(d.Context()))(d)
	d.Cleanup(func() { _ = conn.Close() })
	return func(statement string) error {
		_, err := conn.ExecContext(d.Context(), statement)
		return err
	}
}

// jobKey is the key of the name "job", as docs/formats.md gives it.
const jobKey = `SHA2(CONCAT_WS(0x00, 'lock', DATABASE(), 'distlock', 'job'), 256)`

// take waits for the name "job", and releases it.
func take(ctx context.Context, locker *distlock.Locker) error {
	return locker.Do(ctx, "job", func(context.Context) error { return nil })
}
