package pglock_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/pglock"
)

func TestOpenSaysWhatIsWrong(t *testing.T) {
	t.Parallel()
	server := testserver.PostgresPrimary(t)
	admin := testserver.PostgresPool(t, server)
	exec(t, admin, "CREATE ROLE app LOGIN PASSWORD 'another'")
	url := "postgres://postgres:" + locktest.Secret + "@" + server.Address + "/postgres?sslmode=disable"
	pooled := testserver.PostgresURL(testserver.PgBouncer(t, server, "transaction", 2).Address)
	for bad, words := range map[string][]string{
		url + "&mdoe=row":                                              {"mdoe", "spelling", "mode"},
		url + "&max-conns=3":                                           {"max-conns", "max_conns"},
		url + "&mode=rows":                                             {"advisory or row"},
		url + "&sslcrl=revoked.pem":                                    {"sslcrl", "not supported"},
		url + "&gssencmode=require":                                    {"gssencmode", "not supported", "disable"},
		url + "&oauth_client_secret=" + locktest.Secret:                {"oauth_client_secret", "not supported"},
		url + "&keepalives_idle=soon":                                  {"keepalives_idle", "whole number"},
		url + "&shared_buffers=1GB":                                    {"shared_buffers", "remove"},
		url + "&channel_binding=require":                               {"channel binding"},
		url + "&require_auth=scram-sha-256":                            {"require_auth"},
		url + "&target_session_attrs=standby":                          {"standby"},
		pooled + "&dbname=shop":                                        {"shop", "database's name"},
		"postgres://postgres@" + server.Address + "/postgres?ssl=true": {"refused TLS"},
		url + "&max_conns=0":                                           {"1 or more"},
		pooled:                                                         {"mode=row", "pooler=session"},
		pooled + "&mdoe=row":                                           {"mdoe", "spelling"},
		pooled + "&pooler=session":                                     {"transaction mode", "mode=row"},
		url + "&connect_timeout=soon&sslpassword=" + locktest.Secret:   {"connect_timeout"},
		"postgres://app:" + locktest.Secret + "@" + server.Address + "/postgres": {"check the user"},
		"postgres://postgres@" + server.Address + "/shop":                        {"shop", "database's name"},
	} {
		if err := locktest.OpenFails(t, bad, words...); errors.Is(err, distlock.ErrUnavailable) {
			t.Errorf("a mistake is reported as an outage: %v", err)
		}
	}
	if err := locktest.OpenFails(t, "postgres://app:"+locktest.Secret+"@"+testserver.UnusedAddress(t), "is running"); !errors.Is(err, distlock.ErrUnavailable) {
		t.Errorf("nobody listens: %v", err)
	}
	locktest.Cycle(t, locktest.Open(t, url), "job")
	standby := testserver.PostgresURL(testserver.PostgresStandby(t, server).Address)
	inBothModes(t, standby, func(t *testing.T, url string) {
		_ = locktest.OpenFails(t, url, "standby", "primary")
		_ = locktest.OpenFails(t, url+"&target_session_attrs=standby", "standby", "primary")
	})
}

func TestURLsAsPeopleTypeThem(t *testing.T) {
	t.Parallel()
	server := testserver.Postgres(t)
	exec(t, testserver.PostgresPool(t, server), `CREATE ROLE "o'neil" SUPERUSER LOGIN PASSWORD 'p@ss ''w\rd/'`)
	host, port, _ := strings.Cut(server.Address, ":")
	locktest.Lock(t, locktest.Open(t, testserver.PostgresURL(server.Address)), "job")
	for _, url := range []string{
		" PostgreSQL://postgres@" + server.Address + "/postgres/?SSLMode=Disable&Mode=ROW&TTL=5 seconds\n",
		"postgres:///postgres?host=" + host + "&port=" + port + "&user=postgres",
		"postgres://o'neil:p%40ss%20'w%5Crd%2F@" + server.Address + "/postgres?pool_max_conns=4&application_name=my app",
		testserver.PostgresURL(server.Address) + "&keepalives=1&keepalives_idle=30&keepalives_interval=10&keepalives_count=3&tcp_user_timeout=9000" +
			"&gssencmode=disable&sslcompression=0&ssl_min_protocol_version=TLSv1.2&load_balance_hosts=disable&client_encoding=auto",
		"postgres://postgres@" + testserver.UnusedAddress(t) + "," + server.Address + "/postgres",
	} {
		locktest.Refused(t, locktest.Open(t, url), "job")
	}
	locktest.Open(t, testserver.PostgresURL(server.Address)+"&fallback_application_name=web")
	shows(t, testserver.PostgresPool(t, server), "SELECT application_name FROM pg_stat_activity WHERE application_name = 'web' LIMIT 1", "web")
}

func TestManyStartTogetherOnANewDatabase(t *testing.T) {
	t.Parallel()
	url := testserver.PostgresURL(testserver.Postgres(t).Address)
	var starting sync.WaitGroup
	for range 12 {
		starting.Go(func() {
			locker, err := distlock.Open(t.Context(), url)
			if err == nil {
				err = errors.Join(locker.Do(t.Context(), "job", func(context.Context) error { return nil }), locker.Close())
			}
			if err != nil {
				t.Error(err)
			}
		})
	}
	starting.Wait()
}

func TestOpenLogsWhatWeakensTheGuarantees(t *testing.T) {
	t.Parallel()
	server := testserver.PostgresPrimary(t)
	admin, url := testserver.PostgresPool(t, server), testserver.PostgresURL(server.Address)
	pooled := testserver.PostgresURL(testserver.PgBouncer(t, server, "session", 5).Address)
	logs := func(url string, want ...string) {
		t.Helper()
		var log locktest.Log
		locktest.Must(t, locktest.Open(t, url, log.Option()).Close())
		for _, cure := range []string{"synchronous_standby_names", "fsync = on", "max_locks_per_transaction", "size its pool", "session mode"} {
			if log.Has(cure) != slices.Contains(want, cure) {
				t.Errorf("%s: %q is logged: %t", url, cure, log.Has(cure))
			}
		}
	}
	logs(url, "synchronous_standby_names")
	testserver.PostgresStandby(t, server)
	logs(url)
	logs(url+"&max_locks=100000", "max_locks_per_transaction")
	logs(pooled+"&mode=row", "size its pool")
	logs(pooled+"&pooler=session", "session mode")
	exec(t, admin, "ALTER SYSTEM SET fsync = off")
	exec(t, admin, "SELECT pg_reload_conf()")
	shows(t, admin, "SHOW fsync", "off")
	logs(url, "fsync = on")
}

// The pool's connections are too short-lived to hold a lock.
func TestNewTakesNothingFromThePool(t *testing.T) {
	t.Parallel()
	server := testserver.Postgres(t)
	url := testserver.PostgresURL(server.Address)
	admin, other := testserver.PostgresPool(t, server), locktest.Open(t, url)
	config := locktest.Succeeds(pgxpool.ParseConfig(url + "&pool_max_conns=1&pool_max_conn_lifetime=1ms"))(t)
	config.ConnConfig.User = "set by the hook"
	var hooked atomic.Int32
	config.BeforeConnect = func(_ context.Context, c *pgx.ConnConfig) error { c.User = "postgres"; return nil }
	config.AfterConnect = func(context.Context, *pgx.Conn) error { hooked.Add(1); return nil }
	pool := locktest.Succeeds(pgxpool.NewWithConfig(t.Context(), config))(t)
	defer pool.Close()

	for _, options := range [][]distlock.Option{nil, {pglock.WithRowLocks()}} {
		hooked.Store(0)
		locker := locktest.Succeeds(pglock.New(t.Context(), pool, options...))(t)
		if hooked.Load() == 0 {
			t.Error("AfterConnect was not called")
		}
		for range 10 {
			locktest.Must(t, locker.Do(t.Context(), "job", func(context.Context) error {
				locktest.Refused(t, other, "job")
				return nil
			}))
			awaitClaims(t, admin, "job", 0)
		}
		locktest.Must(t, locker.Close())
		if name := pool.Config().ConnConfig.RuntimeParams["application_name"]; name != "" {
			t.Errorf("the pool was reconfigured: %q", name)
		}
		if stat := pool.Stat(); stat.AcquireCount()+stat.NewConnsCount() > 0 {
			t.Errorf("the pool was used: %+v", stat)
		}
	}
	refusal := errors.New("no such secret")
	config.BeforeConnect = func(context.Context, *pgx.ConnConfig) error { return refusal }
	refusing := locktest.Succeeds(pgxpool.NewWithConfig(t.Context(), config))(t)
	defer refusing.Close()
	if _, err := pglock.New(t.Context(), refusing); !errors.Is(err, refusal) || errors.Is(err, distlock.ErrUnavailable) {
		t.Errorf("a hook's own error: %v", err)
	}
	if _, err := pglock.New(t.Context(), nil); err == nil {
		t.Error("a nil pool was accepted")
	}
}
