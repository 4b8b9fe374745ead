package memcachelock_test

import (
	"context"
	"errors"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/faultnet"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/memcachelock"
)

func init() { faultnet.ResolveTo("127.0.0.1", "127.0.0.2") }

func isRefusal(t *testing.T, err error, word string) {
	t.Helper()
	if err == nil || errors.Is(err, distlock.ErrUnavailable) || !strings.Contains(err.Error(), word) {
		t.Errorf("want a refusal that mentions %q, got %v", word, err)
	}
}

func TestOpenRefusesANameWithSeveralServers(t *testing.T) {
	servers := []*testserver.Server{testserver.Memcached(t), testserver.Memcached(t)}
	t.Run("LoadBalancer", func(t *testing.T) {
		var dials atomic.Int32
		_, err := distlock.Open(t.Context(), urlOf(servers[0]), distlock.WithSetting(func(config *driver.Config) {
			config.Dial = func(ctx context.Context, network, _ string) (net.Conn, error) {
				return new(net.Dialer).DialContext(ctx, network, servers[dials.Add(1)%2].Address)
			}
		}))
		isRefusal(t, err, "several Memcached servers")
	})
	t.Run("DNS", func(t *testing.T) {
		_, port, _ := net.SplitHostPort(servers[0].Address)
		relay := locktest.Succeeds(faultnet.New())(t)
		t.Cleanup(relay.Close)
		listener := locktest.Succeeds(net.Listen("tcp", "127.0.0.2:"+port))(t)
		t.Cleanup(func() { _ = listener.Close() })
		go relay.Serve(listener, servers[1].Address)
		url := "memcached://cache.test:" + port
		isRefusal(t, locktest.OpenFails(t, url), "several Memcached servers")

		relay.Redirect(servers[0].Address) // Two ways to one server are safe.
		locktest.Cycle(t, locktest.Open(t, url), "job")
	})
}

// lockOnNewConnection makes the Locker connect, by keeping its only connection busy with another Lock.
func lockOnNewConnection(t *testing.T, locker *distlock.Locker, link *faultnet.Network) error {
	t.Helper()
	link.HoldRequests()
	var waiters []<-chan locktest.Outcome
	for _, name := range []string{"first", "second"} {
		waiters = append(waiters, locktest.Start(locktest.Within(t, locktest.Timeout), locker, name))
		locktest.Eventually(t, "the request is on its way", func() bool { return link.Pending() >= len(waiters) })
	}
	link.Heal()
	<-waiters[0]
	return (<-waiters[1]).Err
}

func TestNameIsFollowedOnlyOnceTheOldServerHasStopped(t *testing.T) {
	old, next := testserver.Memcached(t), testserver.Memcached(t)
	locker, link := locktest.OpenLinked(t, urlOf(old)+"lock_delay=0s")
	link.Redirect(next.Address)
	isRefusal(t, lockOnNewConnection(t, locker, link), "several Memcached servers")

	old.Kill()
	locktest.Lock(t, locker, "job")
	locktest.Refused(t, locktest.Open(t, urlOf(next)), "job")
}

func TestOldServerThatIsOnlySlowIsNotTakenForStopped(t *testing.T) {
	t.Parallel()
	old, next := testserver.Memcached(t), testserver.Memcached(t)
	locker, link := locktest.OpenLinked(t, urlOf(old)+"ttl=5s")
	holder := locktest.Open(t, urlOf(old)+"ttl=5s")
	leases := map[string]*distlock.Lease{"a": locktest.Lock(t, holder, "a"), "b": locktest.Lock(t, holder, "b")}
	old.Freeze()
	link.Redirect(next.Address)
	var waiting sync.WaitGroup
	defer waiting.Wait()
	for name, lease := range leases { // one of the two needs a new connection at once
		waiting.Go(func() {
			if got := <-locktest.Start(locktest.Within(t, locktest.Timeout), locker, name); got.Err != nil || lease.Context().Err() == nil {
				t.Errorf("%s: got %v while the old holder had %v", name, got.Err, lease.Context().Err())
			}
		})
	}
}

func TestFlushedServerIsNotTakenForAnother(t *testing.T) {
	server := testserver.Memcached(t)
	locker, link := locktest.OpenLinked(t, urlOf(server)+"lock_delay=0s")
	ask(t, server, "flush_all")
	locktest.Must(t, lockOnNewConnection(t, locker, link))
}

func TestServerWithoutCASIsRefusedAfterOpenToo(t *testing.T) {
	old, next := testserver.Memcached(t), testserver.Memcached(t, "--disable-cas")
	moved, link := locktest.OpenLinked(t, urlOf(old))
	link.Redirect(next.Address)
	old.Kill()
	own := locktest.Succeeds(memcachelock.New(t.Context(), clientOf(t, next), locktest.KnownNew))(t)
	t.Cleanup(func() { _ = own.Close() })
	for _, locker := range []*distlock.Locker{moved, own} {
		_, err := locker.Mutex("job").Lock(locktest.Within(t, locktest.Timeout))
		isRefusal(t, err, "--disable-cas")
	}
}
