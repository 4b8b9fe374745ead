package mysqllock_test

import (
	"testing"

	"github.com/distlock/distlock/conformance"
	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/testserver"
	_ "github.com/distlock/distlock/mysqllock"
)

// The modes share nearly all their code, so the other combinations are among the topologies.
func TestConformance(t *testing.T) {
	t.Parallel()
	server := testserver.MySQL(t)
	plain := harness.MySQL(testserver.MySQLURL(server.Address), testserver.MySQLDB(t, server))
	t.Run("named", func(t *testing.T) { conformance.Run(t, plain) })
	t.Run("mixed", func(t *testing.T) { conformance.Run(t, harness.InRandomModes(plain)) })
}

// Readers and permits take no companion lock, so they are the same in every mode.
func TestTopologyOtherModes(t *testing.T) {
	server := testserver.MySQL(t)
	url, admin := testserver.MySQLURL(server.Address), testserver.MySQLDB(t, server)
	t.Run("row", func(t *testing.T) { conformance.Run(t, harness.MySQL(url+"&mode=row", admin)) })
	t.Run("lease", func(t *testing.T) { conformance.Run(t, harness.MySQL(url+"&mode=lease", admin)) })
	t.Run("adapted", func(t *testing.T) { conformance.RunAdapted(t, harness.MySQL(url+"&mode=lease", admin)) })
}
