package mysqllock_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os/exec"
	"strings"
	"sync"
	"testing"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/faultnet"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/internal/timing"
)

// newName returns a proxy that can be pointed at another server, and the option that connects through it.
func newName(t testing.TB) (*faultnet.Network, distlock.Option) {
	name := locktest.Succeeds(faultnet.New())(t)
	t.Cleanup(name.Close)
	return name, distlock.WithSetting(func(config *driver.Config) { config.Dial = name.Dial })
}

// dump returns a script that restores the database.
func (d database) dump() string {
	host, port, _ := net.SplitHostPort(d.server.Address)
	return string(locktest.Succeeds(exec.CommandContext(d.Context(), "mariadb-dump", "--no-defaults", "--protocol=tcp",
		"--host="+host, "--port="+port, "--user=root", "--single-transaction", "--hex-blob", "--skip-comments", d.name).Output())(d))
}

// The first server is demoted, so these take turns.
func TestFailover(t *testing.T) {
	t.Parallel()
	first, second := testserver.MySQL(t), testserver.MySQL(t)
	for _, mode := range []string{"named", "row"} {
		t.Run("Switchover/"+mode, func(t *testing.T) { switchover(newDatabase(t, first), second, mode) })
		t.Run("Restore/"+mode, func(t *testing.T) { restore(newDatabase(t, first), mode) })
	}
	timing.Run(t, "ReplicaThatLacksTheHoldIsPromoted", func(t *testing.T) {
		d := newDatabase(t, first)
		locktest.Cycle(t, locktest.Open(t, d.url+"&ttl=6s"), "earlier")
		replica := d.copyTo(second)
		locktest.ToldFirst(t, d.url, func() {}, func(ctx context.Context) error { return take(ctx, locktest.OpenUnaware(t, replica.url+"&ttl=6s")) })
	})
	t.Run("SecondWritableServer", func(t *testing.T) { secondWritableServer(newDatabase(t, first), second) })
	t.Run("AuroraReader", func(t *testing.T) { auroraReader(newDatabase(t, first), second) })
}

// copyTo plays the part of replication.
func (d database) copyTo(server *testserver.Server) database {
	replica := createDatabase(d.T, server, d.name)
	replica.exec(d.dump())
	return replica
}

func switchover(old database, second *testserver.Server, mode string) {
	old.url += "&lock_delay=0s"
	name, byName := newName(old)
	// Each Locker makes one kind of call first, so that none profits from what another call found out.
	open := func() *distlock.Locker {
		locker := locktest.Open(old, old.url+"&mode="+mode, byName)
		var warming sync.WaitGroup
		for i := range 4 {
			lease := locktest.Lock(old, locker, fmt.Sprint("warm-", i))
			defer func() { locktest.Must(old, lease.Unlock(old.Context())) }()
			warming.Go(func() { _, _ = locker.Inspect(old.Context(), "job") })
		}
		warming.Wait()
		return locker
	}
	locking, loading, saving, inspecting, listing := open(), open(), open(), open(), open()
	before := locktest.Cycle(old, locking, "job")
	old.once(saving, "before", "first")

	old.with("read_only = 1", func() {
		primary := old.copyTo(second)
		name.Redirect(second.Address)
		direct := locktest.Open(primary, primary.url+"&mode="+mode+"&ttl=3s&lock_delay=0s")
		primary.once(direct, "after", "first")
		held := locktest.Lock(primary, direct, "job")

		locktest.Refused(old, locking, "job")
		if value, err := loading.Driver().Info().Results.Load(old.Context(), "after"); value.Value == nil || err != nil {
			old.Errorf("the result on the new primary was missed: %v", err)
		}
		for i := range 5 {
			for _, key := range []string{"new", "after", "before"} {
				offered := map[bool]string{true: "first", false: "again"}[i == 0 && key == "new"]
				if got := old.once(saving, key, offered); got != "first" {
					old.Errorf("the key %q ran again", key)
				}
			}
		}
		primary.expect("SELECT COUNT(*) FROM distlock_results", "3")
		old.expect("SELECT COUNT(*) FROM distlock_results", "1")
		listed := 0
		for line, err := range listing.List(old.Context(), "job") {
			locktest.Must(old, err)
			listed += len(line.Holders)
		}
		line := locktest.Succeeds(inspecting.Inspect(old.Context(), "job"))(old)
		if listed != 1 || len(line.Holders) != 1 {
			old.Fatalf("List shows %d holders, and Inspect %+v", listed, line)
		}
		locktest.Must(old, inspecting.Break(old.Context(), line.Holders[0]))
		locktest.Lost(old, held, locktest.Timeout)
		if after := locktest.Cycle(old, locking, "job"); after <= held.Token() || held.Token() <= before {
			old.Errorf("the tokens were %d, %d and %d", before, held.Token(), after)
		}
	})
}

func secondWritableServer(d database, second *testserver.Server) {
	var log locktest.Log
	name, byName := newName(d)
	locker := locktest.Open(d, d.url+"&mode=row&lock_delay=0s", byName, log.Option())
	locktest.Lock(d, locker, "uses the first connection")
	d.copyTo(second)
	name.Redirect(second.Address)
	if locktest.Cycle(d, locker, "job"); !log.Has("now leads to another server") {
		d.Error("the second server was not reported")
	}
}

func restore(d database, mode string) {
	d.url += "&lock_delay=0s&mode=" + mode
	live := locktest.Open(d, d.url)
	locktest.Cycle(d, live, "job")
	d.once(live, "order", "first")
	backup := d.dump()
	rises := func(locker *distlock.Locker, earlier int64) {
		d.Helper()
		d.exec(backup)
		if later := locktest.Cycle(d, locker, "job"); later <= earlier {
			d.Errorf("token %d came after %d", later, earlier)
		}
		if got := d.once(locker, "order", "again"); got != "first" {
			d.Errorf("the result is %q", got)
		}
	}
	locktest.Cycle(d, live, "job")
	rises(locktest.Open(d, d.url), locktest.Cycle(d, live, "job"))
	d.exec("UPDATE distlock_sequence SET latest = 1 << 55") // as if the restored server's clock were behind
	rises(live, locktest.Cycle(d, live, "job"))
}

// After a failover Aurora restarts the old writer as a reader, and for a while the name still leads to it.
func auroraReader(old database, second *testserver.Server) {
	old.url += "&lock_delay=0s"
	name, byName := newName(old)
	lockers := []*distlock.Locker{locktest.Open(old, old.url, byName), locktest.Open(old, old.url+"&mode=row", byName)}
	writer := old.copyTo(second)
	writer.once(locktest.Open(writer, writer.url+"&lock_delay=0s"), "order", "first")
	testserver.RestartMySQL(old.server, "innodb_read_only=1")
	old.expect("SELECT @@innodb_read_only AND NOT @@read_only", "1")

	if err := locktest.OpenFails(old, old.url, "innodb_read_only", "primary"); errors.Is(err, distlock.ErrUnavailable) {
		old.Errorf("a wrong address is reported as an outage: %v", err)
	}
	for _, locker := range lockers {
		_, lockErr := locker.Mutex("job").TryLock(old.Context())
		_, inspectErr := locker.Inspect(old.Context(), "job")
		for _, err := range []error{lockErr, inspectErr} {
			if !errors.Is(err, distlock.ErrUnavailable) || !strings.Contains(err.Error(), "innodb_read_only") {
				old.Errorf("on a reader: %v", err)
			}
		}
	}
	name.Redirect(second.Address)
	for _, locker := range lockers {
		if got := old.once(locker, "order", "again"); got != "first" {
			old.Errorf("the result is %q", got)
		}
		locktest.Cycle(old, locker, "job")
	}
}
