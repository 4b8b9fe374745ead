package zklock_test

import (
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/go-zookeeper/zk"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/faultnet"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/zklock"
)

// A JVM is slow to start, so these share one. The first expects it to be empty, and the last closes its root.
func TestOneServer(t *testing.T) {
	server := testserver.ZooKeeper(t, "enforceQuota=true")
	t.Run("StoredFormatOfSharersAndResults", func(t *testing.T) { storesSharersAndResults(t, server) })
	t.Run("StoredFormat", func(t *testing.T) { storesAHold(t, server) })
	t.Run("HeldSince", func(t *testing.T) { showsHeldSince(t, server) })
	t.Run("Addresses", func(t *testing.T) { triesEveryAddressOfAName(t, server) })
	t.Run("Numbers", func(t *testing.T) { startsItsNumbersAgainSafely(t, server) })
	t.Run("EmptyPrefix", func(t *testing.T) { takesPathsWithAnEmptyPrefix(t, server) })
	t.Run("Capacity", func(t *testing.T) { keepsASessionWithinWhatTheServerCanDelete(t, server) })
	t.Run("Quota", func(t *testing.T) { takesAFullQuotaForARefusal(t, server) })
	t.Run("Open", func(t *testing.T) { saysWhatIsWrongAtOpen(t, server) })
}

func saysWhatIsWrongAtOpen(t *testing.T, server *testserver.Server) {
	restrict(t, server)
	url := "zk://app:" + locktest.Secret + "@" + server.Address + "/app"
	for bad, words := range map[string][]string{
		url + "?ttl=200ms":                {"shorter than 500ms"},
		url + "?tll=5s":                   {"tll", "ttl"},
		url + "?acl=closed":               {"open or creator"},
		url + "?marker=a/b":               {"marker"},
		url + "?prefix=%F0%9F%94%92":      {"printable"},
		"zk://" + server.Address + "/app": {"user and password"},
		"zk://nobody:" + locktest.Secret + "@" + server.Address + "/app": {"user and password"},
		"zk://" + locktest.Secret + "@" + server.Address:                 {"USER:PASSWORD@"},
	} {
		if err := locktest.OpenFails(t, bad, words...); errors.Is(err, distlock.ErrUnavailable) {
			t.Errorf("a mistake is reported as an outage: %v", err)
		}
	}
	if err := locktest.OpenFails(t, "zk://app:"+locktest.Secret+"@"+testserver.UnusedAddress(t), "is running"); !errors.Is(err, distlock.ErrUnavailable) {
		t.Errorf("nobody listens: %v", err)
	}
}

func TestLazyOpenChecksTheURLWithoutAServer(t *testing.T) {
	url := "zk://" + testserver.UnusedAddress(t) + "?connect=lazy"
	if guarantees := locktest.Open(t, url).Guarantees(); !guarantees.Fencing || guarantees.ResultBytes == 0 {
		t.Errorf("%+v", guarantees)
	}
	for bad, word := range map[string]string{"&marker=a/b": "marker", "&prefix=%F0%9F%94%92": "printable", "&prefix=%FF": "printable", "&acl=creator": "USER:PASSWORD@"} {
		_ = locktest.OpenFails(t, url+bad, word)
	}
}

func TestLocalSessionsAreRefused(t *testing.T) {
	// Only an ensemble has local sessions, so this is an ensemble of one.
	server := testserver.ZooKeeper(t, "standaloneEnabled=false", "localSessionsEnabled=true",
		"server.1="+testserver.UnusedAddress(t)+":"+testserver.UnusedPort(t))
	if err := locktest.OpenFails(t, "zk://"+server.Address, "localSessionsUpgradingEnabled"); errors.Is(err, distlock.ErrUnavailable) {
		t.Errorf("a refusal is reported as an outage: %v", err)
	}
}

func takesAFullQuotaForARefusal(t *testing.T, server *testserver.Server) {
	client, locker := testserver.ZooKeeperClient(t, server), locktest.Open(t, "zk://"+server.Address+"?prefix=quota")
	lease := locktest.Lock(t, locker, "job")
	for _, node := range [][2]string{{"", ""}, {"/zookeeper_limits", "count=-1,bytes=-1=;countHardLimit=5"}, {"/zookeeper_stats", "count=0,bytes=0"}} {
		locktest.Succeeds(client.Create("/zookeeper/quota/quota"+node[0], []byte(node[1]), 0, zk.WorldACL(zk.PermAll)))(t)
	}
	failsWith(t, locker, "setquota")
	locktest.Must(t, lease.Unlock(t.Context()))
	locktest.Cycle(t, locker, "job")
}

// failsWith checks that Lock is refused, with an error that mentions word.
func failsWith(t *testing.T, locker *distlock.Locker, word string) {
	t.Helper()
	_, err := locker.Mutex("another").Lock(locktest.Within(t, locktest.Timeout))
	if err == nil || errors.Is(err, distlock.ErrUnavailable) || !strings.Contains(err.Error(), word) {
		t.Errorf("want a refusal that mentions %q, got %v", word, err)
	}
}

func init() { faultnet.ResolveTo("127.0.0.2", "127.0.0.3", "127.0.0.1") }

func triesEveryAddressOfAName(t *testing.T, server *testserver.Server) {
	_, port, _ := net.SplitHostPort(server.Address)
	// A server without a quorum accepts each connection and hangs up.
	for _, host := range []string{"127.0.0.2", "127.0.0.3"} {
		listener := locktest.Succeeds(net.Listen("tcp", host+":"+port))(t)
		t.Cleanup(func() { _ = listener.Close() })
		go func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				_ = conn.Close()
			}
		}()
	}
	for range 5 { // Each Locker has its own order.
		locktest.Cycle(t, locktest.Open(t, "zk://ensemble.test:"+port), "job")
	}
}

func TestHolderIsToldFirstWhenTheServerGrantsAShorterSession(t *testing.T) {
	t.Parallel()
	url := "zk://" + testserver.ZooKeeper(t, "maxSessionTimeout=3000").Address + "?ttl=30s"
	var log locktest.Log
	a, link := locktest.OpenLinked(t, url, log.Option())
	if !log.Has("maxSessionTimeout") {
		t.Error("no warning")
	}
	lease := locktest.Lock(t, a, "job")
	waiter := locktest.Start(t.Context(), locktest.Open(t, url), "job")
	link.Blackhole()
	locktest.Granted(t, waiter, locktest.Prompt)
	if lease.Context().Err() == nil {
		t.Error("the holder has not been told")
	}
}

// A server cannot be driven to 2^31, so the end is moved to where five Lockers queue across it.
func startsItsNumbersAgainSafely(t *testing.T, server *testserver.Server) {
	zklock.SetLastNumber(t, 7)
	url := "zk://" + server.Address + "/numbers"
	var lockers []*distlock.Locker
	for range 5 {
		lockers = append(lockers, locktest.Open(t, url))
	}
	locktest.Contend(t, lockers, "job", 10)
}

func takesPathsWithAnEmptyPrefix(t *testing.T, server *testserver.Server) {
	locker := locktest.Open(t, "zk://"+server.Address+"?prefix=")
	locktest.Cycle(t, locker, "/locks/job")
	for _, name := range []string{"job", "/", "/a/", "/a//b", "/a/..", "/a\x00", "/🔒"} {
		if _, err := locker.Mutex(name).Lock(locktest.Within(t, locktest.Timeout)); !errors.Is(err, distlock.ErrInvalidName) {
			t.Errorf("%q: %v", name, err)
		}
	}
}

func keepsASessionWithinWhatTheServerCanDelete(t *testing.T, server *testserver.Server) {
	locker := locktest.Open(t, "zk://"+server.Address)
	long := strings.Repeat("\xff", 1020) // 3,060 bytes once escaped
	var leases []*distlock.Lease
	for len(leases) < 1000 {
		lease, err := locker.Mutex(fmt.Sprint(long, len(leases))).TryLock(t.Context())
		if errors.Is(err, distlock.ErrCapacity) {
			break
		}
		locktest.Must(t, err)
		leases = append(leases, locktest.UnlockAtClose(lease))
	}
	if len(leases) != 319 {
		t.Fatalf("it took %d locks", len(leases))
	}
	waiter := locktest.Start(t.Context(), locker, long+"next")
	locktest.Must(t, leases[0].Unlock(t.Context()))
	locktest.Granted(t, waiter, locktest.Prompt)
}
