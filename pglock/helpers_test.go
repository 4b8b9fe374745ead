package pglock_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/once"
)

func exec(t *testing.T, pool *pgxpool.Pool, sql string) {
	t.Helper()
	locktest.Succeeds(pool.Exec(t.Context(), sql))(t)
}

func number(t *testing.T, pool *pgxpool.Pool, sql string) (n int64) {
	t.Helper()
	locktest.Must(t, pool.QueryRow(t.Context(), sql).Scan(&n))
	return n
}

// runProgram has the server run its own programs, so that their version is the right one.
func runProgram(t *testing.T, admin *pgxpool.Pool, command string) {
	t.Helper()
	exec(t, admin, fmt.Sprintf("COPY (SELECT WHERE false) TO PROGRAM 'export PGHOST=127.0.0.1 PGPORT=%d PGUSER=postgres; %s'",
		number(t, admin, "SELECT inet_server_port()"), command))
}

func awaitClaims(t *testing.T, pool *pgxpool.Pool, name string, want int) {
	t.Helper()
	locktest.Claims(t, harness.Postgres("", pool).Claims, name, want)
}

// followAdvice runs the SQL that Open gives to the role app, which lacks rights.
func followAdvice(t *testing.T, admin *pgxpool.Pool, url string) {
	t.Helper()
	_, advice, _ := strings.Cut(locktest.OpenFails(t, url, "CREATE TABLE", "GRANT").Error(), "\n")
	exec(t, admin, strings.ReplaceAll(advice, "the_role", "app"))
}

type lockFunc = locktest.Take

// start calls lock in the background.
func start(ctx context.Context, lock lockFunc) <-chan locktest.Outcome {
	result := make(chan locktest.Outcome, 1)
	go func() {
		lease, err := lock(ctx)
		result <- locktest.Outcome{Lease: locktest.UnlockAtClose(lease), Err: err}
	}()
	return result
}

func inspect(t *testing.T, locker *distlock.Locker, name string) distlock.Line {
	t.Helper()
	return locktest.Succeeds(locker.Inspect(t.Context(), name))(t)
}

// gives checks what once.Do returns when its function would return offered.
func gives(t *testing.T, locker *distlock.Locker, key, offered, want string) {
	t.Helper()
	got, err := once.Do(locktest.Within(t, locktest.Timeout), locker, key, time.Hour, func(context.Context) ([]byte, error) { return []byte(offered), nil })
	if err != nil || string(got) != want {
		t.Fatalf("got %q, %v; want %q", got, err, want)
	}
}

// names returns the names that locker lists.
func names(t *testing.T, locker *distlock.Locker) (listed []string) {
	t.Helper()
	for line, err := range locker.List(t.Context(), "") {
		locktest.Must(t, err)
		listed = append(listed, line.Name)
	}
	return listed
}
