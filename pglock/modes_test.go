package pglock_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/faultnet"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/pglock"
)

func TestModes(t *testing.T) {
	t.Parallel()
	locktest.SQLModes(t, testserver.PostgresURL(testserver.Postgres(t).Address))
}

func TestHolderIsToldFirstWhenItsConnectionEnds(t *testing.T) {
	t.Parallel()
	tests := map[string]func(*testing.T){}
	for _, fault := range []string{"terminated", "crash"} {
		for _, mode := range []string{"advisory", "row"} {
			tests[fault+"/"+mode] = func(t *testing.T) {
				server := testserver.Postgres(t)
				admin, url := testserver.PostgresPool(t, server), testserver.PostgresURL(server.Address)+"&mode="+mode
				other := locktest.Open(t, url+"&ttl=2s")
				upset := server.Restart
				if fault == "terminated" {
					upset = func() {
						exec(t, admin, "SELECT pg_terminate_backend(pid, 5000) FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 1")
					}
				}
				locktest.ToldFirst(t, url, upset, func(ctx context.Context) error {
					admin.Reset()
					return eitherWay(ctx, other, admin)
				})
			}
		}
	}
	locktest.Together(t, tests)
}

// eitherWay asks for the name "job" with a lease and in a transaction. It returns as soon as either has had it.
func eitherWay(ctx context.Context, locker *distlock.Locker, pool *pgxpool.Pool) error {
	taken := make(chan error, 2)
	go func() { taken <- locker.Do(ctx, "job", func(context.Context) error { return nil }) }()
	go func() {
		taken <- pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error { return pglock.LockTx(ctx, locker, tx, "job") })
	}()
	return <-taken
}

func TestPlainSQL(t *testing.T) {
	t.Parallel()
	server := testserver.Postgres(t)
	admin, url := testserver.PostgresPool(t, server), testserver.PostgresURL(server.Address)
	inBothModes(t, url+"&prefix=", func(t *testing.T, url string) {
		locker, plain := locktest.Open(t, url), locktest.Succeeds(pgx.Connect(t.Context(), strings.Split(url, "&")[0]+"&application_name=legacy"))(t)
		defer func() { _ = plain.Close(context.Background()) }()
		locktest.Succeeds(plain.Exec(t.Context(), "SELECT pg_advisory_lock(-42)"))(t)
		waiter := locktest.Start(t.Context(), locker, "-42")
		shows(t, admin, "SELECT count(*)::text FROM pg_locks WHERE NOT granted", "1") // it blocks, so that it cannot starve
		line, backend := inspect(t, locker, "-42"), plain.PgConn().PID()
		if len(line.Holders) != 1 || len(line.Waiters) != 1 || !line.Holders[0].Foreign || line.Holders[0].Owner != fmt.Sprintf("legacy (backend %d)", backend) {
			t.Fatalf("%+v", line)
		}
		if err := locker.Break(t.Context(), line.Holders[0]); !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), fmt.Sprintf("pg_terminate_backend(%d)", backend)) {
			t.Errorf("Break: %v", err)
		}
		// An earlier release draws a token once it has the key.
		var drawn int64
		locktest.Must(t, plain.QueryRow(t.Context(), "SELECT nextval('distlock_tokens') * pg_advisory_unlock(-42)::int").Scan(&drawn))
		if token := locktest.Granted(t, waiter, locktest.Prompt).Token(); token <= drawn*64 {
			t.Errorf("token %d came after %d", token, drawn*64)
		}
		shows(t, admin, "SELECT pg_try_advisory_xact_lock(-42)::text", "false")
	})
}

// An earlier release may take the key, draw a token and release the key between the entry's turn and the companion.
func TestTokenIsNewerThanThatOfTheCompanionsLastHolder(t *testing.T) {
	t.Parallel()
	server := testserver.Postgres(t)
	admin := testserver.PostgresPool(t, server)
	var drawn atomic.Int64
	locker := locktest.Open(t, testserver.PostgresURL(server.Address), distlock.WithSetting(func(config *driver.Config) {
		dial := config.Dial
		config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			var number int64
			if admin.QueryRow(ctx, "SELECT nextval('distlock_tokens') FROM distlock_leases WHERE key = 'distlock/lock/job'").Scan(&number) == nil {
				drawn.Store(number)
			}
			return dial(ctx, network, address)
		}
	}))
	if token := locktest.Cycle(t, locker, "job"); drawn.Load() == 0 || token <= drawn.Load()*64 {
		t.Errorf("token %d came after %d", token, drawn.Load()*64)
	}
}

// The companion is taken, and its connection ends unnoticed. A transaction takes the key before the entry is written.
func TestCompanionThatEndsBeforeTheEntryIsWrittenGivesNoHold(t *testing.T) {
	t.Parallel()
	server := testserver.Postgres(t)
	admin := testserver.PostgresPool(t, server)
	records, companions := locktest.Succeeds(faultnet.New())(t), locktest.Succeeds(faultnet.New())(t)
	defer records.Close()
	defer companions.Close()
	var route atomic.Pointer[faultnet.Network]
	route.Store(records)
	url := testserver.PostgresURL(server.Address) + "&lock_delay=0s" // a durable entry has a connection of its own
	locker, other := locktest.Open(t, url, distlock.WithSetting(func(config *driver.Config) {
		config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			return route.Load().Dial(ctx, network, address)
		}
	})), locktest.Open(t, url)
	route.Store(companions)
	locktest.Cycle(t, locker, "job")
	route.Store(records)

	records.HoldRequests()
	waiter := locktest.Start(t.Context(), locker, "job")
	const holder = " FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 1"
	shows(t, admin, "SELECT state FROM pg_stat_activity WHERE pid = (SELECT pid"+holder+") AND state_change < now() - interval '50 ms'", "idle")
	companions.Blackhole()
	exec(t, admin, "SELECT pg_terminate_backend(pid, 5000)"+holder)
	tx := locktest.Succeeds(admin.Begin(t.Context()))(t)
	defer func() { _ = tx.Rollback(context.Background()) }()
	locktest.Must(t, pglock.TryLockTx(t.Context(), other, tx, "job"))
	records.Heal()
	locktest.Eventually(t, "the claim checks its companion", func() bool { return companions.Pending() > 0 || len(waiter) > 0 })
	if companions.Cut(); len(waiter) > 0 {
		t.Fatalf("it holds beside the transaction: %+v", <-waiter)
	}
	locktest.Must(t, tx.Rollback(t.Context()))
	locktest.Granted(t, waiter, locktest.Timeout)
}
