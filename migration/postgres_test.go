package migration

import (
	"fmt"
	"testing"

	"github.com/distlock/distlock/internal/locktest"
	"github.com/distlock/distlock/internal/testserver"
	"github.com/distlock/distlock/pglock"
)

func TestPostgres(t *testing.T) {
	t.Parallel()
	url := testserver.PostgresURL(testserver.Postgres(t).Address)
	psql := program("SELECT pg_advisory_lock(42);\n\\echo held\n", "psql", "-qAtX", "-v", "ON_ERROR_STOP=1", url)
	keys := pglock.WithKeys(func(name string) (int64, error) {
		if name == "nightly-report" {
			return 42, nil
		}
		return 0, fmt.Errorf("%q has no key", name)
	})
	for _, mode := range []string{"advisory", "row"} {
		t.Run(mode+"-WithKeys", func(t *testing.T) {
			excludeEachOther(t, psql, locktest.Open(t, url+"&mode="+mode, keys), "nightly-report")
		})
		t.Run(mode+"-number", func(t *testing.T) { excludeEachOther(t, psql, locktest.Open(t, url+"&prefix=&mode="+mode), "42") })
	}
}
