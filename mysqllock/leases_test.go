package mysqllock_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/mysqllock"
)

func TestRecords(t *testing.T) {
	t.Parallel()
	server := testserver.MySQL(t)
	admin, url := testserver.MySQLDB(t, server), testserver.MySQLURL(server.Address)
	locktest.SQLRecords(t, url, admin, "lock_key")
	t.Run("Modes", func(t *testing.T) { locktest.SQLModes(t, url) })

	// With this setting, an insert that meets a row would count as written.
	t.Run("ClientThatCountsFoundRowsIsExcluded", func(t *testing.T) {
		client := testserver.MySQLConfig(server.Address)
		client.ClientFoundRows = true
		locker := locktest.Succeeds(mysqllock.New(t.Context(), client, mysqllock.WithLeases()))(t)
		defer func() { _ = locker.Close() }()
		locktest.Contend(t, []*distlock.Locker{locker, locktest.Open(t, url+"&mode=lease")}, "found", 10)
	})
	t.Run("OutlastsACrash", func(t *testing.T) {
		locktest.OutlastsOutage(t, url+"&mode=lease", func() { server.Kill(); server.Start(); server.AwaitReady() })
	})
}

func TestSmallPages(t *testing.T) {
	t.Parallel()
	url := testserver.MySQLURL(testserver.MySQL(t, "innodb_page_size=8k").Address)
	name := strings.Repeat("n", 1024)
	locktest.Cycle(t, locktest.Open(t, url), name)
	_, err := locktest.Open(t, url, distlock.WithPrefix(strings.Repeat("/", 200))).Mutex(name).TryLock(t.Context())
	if !errors.Is(err, distlock.ErrInvalidName) {
		t.Errorf("TryLock with a key of 1,630 bytes: %v", err)
	}
}

func TestLongContention(t *testing.T) {
	url := testserver.MySQLURL(testserver.MySQL(t).Address)
	t.Run("LastRelease", func(t *testing.T) { locktest.ExcludesTheLastRelease(t, testserver.Root(), url, false) })
	locktest.FleetAt(url + "&mode=lease").HoldsUnderContention(t)
}

func TestFleet(t *testing.T) {
	t.Parallel()
	locktest.FleetIsServed(t, testserver.MySQLURL(testserver.MySQL(t, "max_connections=100").Address))
}
