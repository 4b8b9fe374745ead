package zklock_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/locktest"
	"github.com/distlock/distlock/internal/testserver"
	"github.com/distlock/distlock/zklock"
)

func TestOpenSaysWhatIsWrong(t *testing.T) {
	server := testserver.ZooKeeper(t)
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

func TestHolderIsToldFirstWhenTheServerGrantsAShorterSession(t *testing.T) {
	url := "zk://" + testserver.ZooKeeper(t, "maxSessionTimeout=3000").Address + "?ttl=30s"
	var log locktest.Log
	a, link := locktest.OpenLinked(t, url, log.Option())
	if !log.Has("maxSessionTimeout") {
		t.Error("no warning")
	}
	lease := locktest.Lock(t, a, "job")
	waiter := locktest.Start(t.Context(), locktest.Open(t, url), "job")
	link.Blackhole()
	locktest.Granted(t, waiter, 5*time.Second)
	select {
	case <-lease.Context().Done():
	default:
		t.Error("the holder has not been told")
	}
}

// A server cannot be driven to 2^31, so the end is moved to where five Lockers queue across it.
func TestNumbersStartAgainWithoutTwoHoldersOrAFallingToken(t *testing.T) {
	zklock.SetLastNumber(t, 7)
	url := "zk://" + testserver.ZooKeeper(t).Address
	var lockers []*distlock.Locker
	for range 5 {
		lockers = append(lockers, locktest.Open(t, url))
	}
	locktest.Contend(t, lockers, "job", 10)
}

func TestEmptyPrefixTakesPaths(t *testing.T) {
	locker := locktest.Open(t, "zk://"+testserver.ZooKeeper(t).Address+"?prefix=")
	locktest.Cycle(t, locker, "/locks/job")
	for _, name := range []string{"job", "/", "/a/", "/a//b", "/a/..", "/a\x00", "/🔒"} {
		if _, err := locker.Mutex(name).Lock(locktest.Within(t, locktest.Patience)); !errors.Is(err, distlock.ErrInvalidName) {
			t.Errorf("%q: %v", name, err)
		}
	}
}

func TestNodesOfOneSessionStayWithinWhatTheServerCanDelete(t *testing.T) {
	locker := locktest.Open(t, "zk://"+testserver.ZooKeeper(t).Address)
	long := strings.Repeat("\xff", 1020) // 3,060 bytes once escaped
	var leases []*distlock.Lease
	for len(leases) < 1000 {
		lease, err := locker.Mutex(fmt.Sprint(long, len(leases))).TryLock(t.Context())
		if errors.Is(err, distlock.ErrCapacity) {
			break
		}
		locktest.Must(t, err)
		leases = append(leases, lease)
	}
	if len(leases) != 319 {
		t.Fatalf("it took %d locks", len(leases))
	}
	waiter := locktest.Start(t.Context(), locker, long+"next")
	locktest.Must(t, leases[0].Unlock(t.Context()))
	locktest.Granted(t, waiter, 2*time.Second)
}
