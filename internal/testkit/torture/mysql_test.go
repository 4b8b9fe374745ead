package torture

import (
	"context"
	"flag"
	"testing"

	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

func mySQL(t *testing.T, mode string) topology {
	server := testserver.MySQL(t)
	admin := testserver.MySQLDB(t, server)
	on := sqlTopology(t, harness.MySQL(testserver.MySQLURL(server.Address)+"&mode="+mode, admin))
	on.healthy = func(ctx context.Context) bool { return admin.PingContext(ctx) == nil }
	on.serverFaults = commonFaults([]*testserver.Server{server}, func() *testserver.Server { return server })
	on.faults = 3 // unless a number is asked for: the default run is nearly full
	flag.Visit(func(given *flag.Flag) {
		if given.Name == "faults" {
			on.faults = 0
		}
	})
	return on
}
