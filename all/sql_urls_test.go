package all_test

import (
	"testing"

	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

func TestSQLURLMeansWhatItMeansToTheUsualClient(t *testing.T) {
	t.Parallel()
	const login = "user=app@corp&password=k3+Zr;#"
	postgres, mysql := testserver.Postgres(t), testserver.MySQL(t)
	locktest.Succeeds(testserver.PostgresPool(t, postgres).Exec(t.Context(), `CREATE ROLE "app@corp" SUPERUSER LOGIN PASSWORD 'k3+Zr;#'; CREATE ROLE app SUPERUSER LOGIN PASSWORD 'k3+Zr'`))(t)
	for _, statement := range []string{`CREATE USER 'app@corp' IDENTIFIED BY 'k3+Zr;#'`, `GRANT ALL ON test.* TO 'app@corp'`} {
		locktest.Succeeds(testserver.MySQLDB(t, mysql).ExecContext(t.Context(), statement))(t)
	}
	for _, url := range []string{
		"postgresql://" + postgres.Address + "/postgres?user=app&password=k3+Zr",
		"postgresql://" + postgres.Address + "/postgres?" + login,
		"mysql://" + mysql.Address + "/test?tls=false&" + login,
	} {
		locktest.Cycle(t, locktest.Open(t, url), "job")
	}
	_ = locktest.OpenFails(t, "postgres:///postgres?host="+postgres.Address+","+postgres.Address, "host has a port")
}
