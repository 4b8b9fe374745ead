package pglock_test

import (
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

func TestResults(t *testing.T) {
	t.Parallel()
	server := testserver.PostgresPrimary(t, "synchronous_commit=off", "wal_writer_delay=10s")
	admin, url := testserver.PostgresPool(t, server), testserver.PostgresURL(server.Address)+"&lock_delay=0s"

	t.Run("AnyPrefixHasItsOwn", func(t *testing.T) {
		for _, prefix := range []string{"", "\x00", "\xff'", "a"} {
			gives(t, locktest.Open(t, url, distlock.WithPrefix(prefix)), "not a number", prefix, prefix)
		}
	})
	t.Run("SweepClearsABacklog", func(t *testing.T) {
		exec(t, admin, "INSERT INTO distlock_results SELECT 'retired', int4send(i), 1, now(), '=' FROM generate_series(1, 2500) AS i")
		next, err := locktest.Open(t, url).Driver().Info().Results.Sweep(t.Context())
		if left := number(t, admin, "SELECT count(*) FROM distlock_results"); err != nil || left != 4 || next > time.Hour || next < 50*time.Minute {
			t.Errorf("%d are left, the next for %v: %v", left, next, err)
		}
	})
	t.Run("DroppedTableIsMadeAgain", func(t *testing.T) {
		locker := locktest.Open(t, url)
		exec(t, admin, "DROP TABLE distlock_results")
		gives(t, locker, "job", "first", "first")
	})
	t.Run("OutliveACrashWhateverTheServersCommitSetting", func(t *testing.T) {
		locker := locktest.Open(t, url)
		gives(t, locker, "charge", "first", "first")
		server.Restart()
		gives(t, locker, "charge", "again", "first")
	})
}
