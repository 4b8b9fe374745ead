package zklock_test

import (
	"context"
	"errors"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/faultnet"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

func TestLockerStartsAfreshWhenTheServerComesBackEmpty(t *testing.T) {
	t.Parallel()
	old, empty := testserver.ZooKeeper(t), testserver.ZooKeeper(t)
	locker, link := locktest.OpenLinked(t, "zk://"+old.Address+"/app?ttl=3s")
	for range 10 {
		locktest.Cycle(t, locker, "job")
	}
	lease := locktest.Lock(t, locker, "job")
	link.Redirect(empty.Address)
	old.Kill()
	next := locktest.TakesOver(t, locker, "job", lease)
	locktest.Refused(t, locktest.Open(t, "zk://"+empty.Address+"/app"), "job")
	if token := locktest.Cycle(t, locktest.Open(t, "zk://"+empty.Address+"/wiped"), "job"); token <= next.Token() {
		t.Errorf("with no Locker that knew the prefix, token %d came after %d", token, next.Token())
	}
}

// The server hangs up on the holder's session, which has seen a later zxid.
func TestHolderObjectsWhenTheServerGoesBack(t *testing.T) {
	locktest.Timed(t, func(t *testing.T) {
		data, backup := t.TempDir(), t.TempDir()
		old := testserver.ZooKeeperIn(t, data)
		holders := map[string]*faultnet.Network{}
		var lockers []*distlock.Locker
		for _, prefix := range []string{"restored", "emptied"} {
			locker, link := locktest.OpenLinked(t, "zk://"+old.Address+"?prefix="+prefix)
			if lockers, holders[prefix] = append(lockers, locker), link; prefix == "restored" {
				locktest.Must(t, os.CopyFS(backup, os.DirFS(data)))
			}
		}
		for _, locker := range lockers {
			for range 50 {
				locktest.Cycle(t, locker, "job")
			}
			locktest.Lock(t, locker, "job")
		}
		restored := testserver.ZooKeeperIn(t, backup)
		client := testserver.ZooKeeperClient(t, restored)
		for _, link := range holders {
			link.Redirect(restored.Address)
		}
		old.Kill()
		locktest.InGrace(t, locktest.OpenUnaware(t, "zk://"+restored.Address+"?prefix=emptied"), "job")
		locktest.Eventually(t, "the holder objects", func() bool {
			marker, _, _ := client.Get("/restored/!marker")
			return strings.Contains(string(marker), `"cause":"restored"`)
		})
		locktest.InGrace(t, locktest.Open(t, "zk://"+restored.Address+"?prefix=restored"), "job")
	})
}

func TestRestartStartsNoGracePeriod(t *testing.T) {
	t.Parallel()
	server := testserver.ZooKeeper(t)
	locker := locktest.Open(t, "zk://"+server.Address+"?ttl=60s")
	locktest.Lock(t, locker, "held")
	server.Restart()
	locktest.Cycle(t, locker, "job")
}

func TestRestoredSessionDoesNotKeepALockThatWasReleased(t *testing.T) {
	t.Parallel()
	const ttl = 3 * time.Second
	data, backup := t.TempDir(), t.TempDir()
	old := testserver.ZooKeeperIn(t, data)
	locker, link := locktest.OpenLinked(t, "zk://"+old.Address, distlock.WithTTL(ttl))
	lease := locktest.Lock(t, locker, "job")
	locktest.Must(t, os.CopyFS(backup, os.DirFS(data)))
	locktest.Must(t, lease.Unlock(t.Context()))
	old.Kill()
	<-time.After(ttl) // the length of the outage

	restored := testserver.ZooKeeperIn(t, backup)
	other := locktest.Open(t, "zk://"+restored.Address)
	for range 10 { // The server's zxid passes the last one that the Locker saw, so the session could be resumed.
		locktest.Cycle(t, other, "another")
	}
	link.Redirect(restored.Address)
	locktest.Cycle(t, locker, "another")
	locktest.UnlockAtClose(locktest.Succeeds(other.Mutex("job").TryLock(t.Context()))(t))
}

func TestServerComesBackWithOtherSessionTimeouts(t *testing.T) {
	t.Parallel()
	data := t.TempDir()
	old := testserver.ZooKeeperIn(t, data)
	holder, link := locktest.OpenLinked(t, "zk://"+old.Address+"?ttl=15s")
	long, longLink := locktest.OpenLinked(t, "zk://"+old.Address+"?ttl=60s")
	short, shortLink := locktest.OpenLinked(t, "zk://"+old.Address+"?ttl=2s")
	before := locktest.Lock(t, holder, "before")
	old.Kill()
	server := testserver.ZooKeeperIn(t, data, "minSessionTimeout=3000", "maxSessionTimeout=3000")
	link.Redirect(server.Address)
	longLink.Redirect(server.Address)
	shortLink.Redirect(server.Address)

	after := locktest.Lock(t, holder, "after")
	link.Blackhole()
	other := locktest.Open(t, "zk://"+server.Address)
	for name, lease := range map[string]*distlock.Lease{"before": before, "after": after} {
		locktest.Lock(t, other, name)
		locktest.Lost(t, lease, 0)
	}
	failsWith(t, long, "maxSessionTimeout")
	failsWith(t, short, "minSessionTimeout")
}

func TestServerComesBackAndRequiresALogin(t *testing.T) {
	t.Parallel()
	data := t.TempDir()
	old := testserver.ZooKeeperIn(t, data)
	locker, link := locktest.OpenLinked(t, "zk://"+old.Address+"?ttl=6s")
	lease := locktest.Lock(t, locker, "job")
	locktest.Lasts(t, lease, 200*time.Millisecond) // The holder watches its node, so the client's own request is the first to be refused.
	old.Kill()
	server := testserver.ZooKeeperIn(t, data, "enforce.auth.enabled=true", "enforce.auth.schemes=digest")
	link.Redirect(server.Address)

	failsWith(t, locker, "enforce.auth")
	for _, url := range []string{"zk://" + server.Address, "zk://" + server.Address + "?prefix="} {
		if err := locktest.OpenFails(t, url, "enforce.auth"); errors.Is(err, distlock.ErrUnavailable) {
			t.Errorf("a refusal is reported as an outage: %v", err)
		}
	}
	locktest.Lock(t, locktest.Open(t, "zk://app:"+locktest.Secret+"@"+server.Address), "job")
	locktest.Lost(t, lease, 0)
}

// While its connection is down, a Locker looks at the marker through another session, which sees later zxids.
func TestPositionDoesNotFallWhenASessionResumes(t *testing.T) {
	t.Parallel()
	url := "zk://" + testserver.ZooKeeper(t).Address
	link := locktest.Succeeds(faultnet.New())(t)
	defer link.Close()
	var hangsUp atomic.Bool // as a server does during an election
	locker := locktest.Open(t, url, distlock.WithSetting(func(config *driver.Config) {
		config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			if !hangsUp.Swap(false) {
				return link.Dial(ctx, network, address)
			}
			client, server := net.Pipe()
			go func() { _, _ = server.Read(make([]byte, 1024)); _ = server.Close() }()
			return client, nil
		}
	}))
	markers := locker.Driver().Info().Markers
	var highest int64
	look := func() bool {
		found, err := markers.Swap(locktest.Within(t, locktest.Prompt), "", "", "")
		if err == nil && found.Position < highest {
			t.Fatalf("the position fell from %d to %d", highest, found.Position)
		}
		highest = max(highest, found.Position)
		return err == nil
	}
	for range 3 {
		hangsUp.Store(true)
		link.Cut()
		link.Heal()
		locktest.Eventually(t, "the server has hung up", func() bool { return !hangsUp.Load() })
		locktest.Eventually(t, "the marker is read", look)
		locktest.Eventually(t, "the session has resumed", func() bool {
			look()
			_, err := locker.Inspect(locktest.Within(t, 10*time.Millisecond), "job")
			return err == nil
		})
		look()
	}
}
