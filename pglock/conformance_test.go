package pglock_test

import (
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/distlock/distlock/conformance"
	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	_ "github.com/distlock/distlock/pglock"
)

func inBothModes(t *testing.T, url string, test func(t *testing.T, url string)) {
	for _, mode := range []string{"advisory", "row"} {
		t.Run(mode, func(t *testing.T) { test(t, url+"&mode="+mode) })
	}
}

func inEveryMode(t *testing.T, url string, test func(t *testing.T, url string)) {
	inBothModes(t, url, test)
	t.Run("lease", func(t *testing.T) { test(t, url+"&mode=lease") })
}

func conformsInEveryMode(t *testing.T, url string, admin *pgxpool.Pool) {
	inEveryMode(t, url, func(t *testing.T, url string) { conformance.Run(t, harness.Postgres(url, admin)) })
}

// The modes share nearly all their code, so the other combinations are among the topologies.
func TestConformance(t *testing.T) {
	server := testserver.Postgres(t)
	plain := harness.Postgres(testserver.PostgresURL(server.Address), testserver.PostgresPool(t, server))
	t.Run("advisory", func(t *testing.T) { conformance.Run(t, plain) })
	t.Run("mixed", func(t *testing.T) { conformance.Run(t, harness.InRandomModes(plain)) })
}

func TestTopologyAdapted(t *testing.T) {
	server := testserver.Postgres(t)
	inEveryMode(t, testserver.PostgresURL(server.Address), func(t *testing.T, url string) {
		conformance.RunAdapted(t, harness.Postgres(url, testserver.PostgresPool(t, server)))
	})
}

func TestTopologySynchronousStandby(t *testing.T) {
	primary := testserver.PostgresPrimary(t)
	standby := testserver.PostgresStandby(t, primary)
	conformsInEveryMode(t, testserver.PostgresURL(standby.Address+","+primary.Address), testserver.PostgresPool(t, primary))
}

func TestTopologyRowsThroughATransactionPooler(t *testing.T) {
	server := testserver.PostgresPrimary(t)
	pooler := testserver.PgBouncer(t, server, "transaction", 200)
	conformance.Run(t, harness.Postgres(testserver.PostgresURL(pooler.Address)+"&mode=row", testserver.PostgresPool(t, server)))
}

// All of the suite's Lockers share four server connections.
func TestTopologyLeasesThroughATransactionPooler(t *testing.T) {
	server := testserver.PostgresPrimary(t)
	pooler := testserver.PgBouncer(t, server, "transaction", 4)
	conformance.Run(t, harness.Postgres(testserver.PostgresURL(pooler.Address)+"&mode=lease", testserver.PostgresPool(t, server)))
}

func TestTopologyAdvisoryThroughASessionPooler(t *testing.T) {
	server := testserver.PostgresPrimary(t)
	pooler := testserver.PgBouncer(t, server, "session", 200)
	conformance.Run(t, harness.Postgres(testserver.PostgresURL(pooler.Address)+"&pooler=session", testserver.PostgresPool(t, server)))
}

func TestTopologyLimitedRoleOverTLS(t *testing.T) {
	certs := testserver.NewCertificates(t)
	server := testserver.PostgresTLS(t, certs)
	admin := testserver.PostgresPool(t, server)
	url := "postgres://app:" + locktest.Secret + "@" + server.Address + "/postgres?sslmode=verify-full&sslrootcert=" + certs.CA
	exec(t, admin, "CREATE ROLE app LOGIN PASSWORD '"+locktest.Secret+"'")
	followAdvice(t, admin, url)
	conformsInEveryMode(t, url, admin)
}
