package pglock_test

import (
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/distlock/distlock/internal/harness"
	"github.com/distlock/distlock/internal/locktest"
)

func exec(t *testing.T, pool *pgxpool.Pool, sql string) {
	t.Helper()
	locktest.Succeeds(pool.Exec(t.Context(), sql))(t)
}

func number(t *testing.T, pool *pgxpool.Pool, sql string, arguments ...any) (n int64) {
	t.Helper()
	locktest.Must(t, pool.QueryRow(t.Context(), sql, arguments...).Scan(&n))
	return n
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
