package etcdlock_test

import (
	"context"
	"errors"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/faultnet"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

func init() { faultnet.ResolveTo("127.0.0.2", "127.0.0.3") }

// openMovable returns a Locker whose endpoint is like a DNS name: after move,
// new connections go to another server, and the old ones stay open.
func openMovable(t *testing.T, first *testserver.Server, options ...distlock.Option) (locker *distlock.Locker, move func(*testserver.Server)) {
	t.Helper()
	locker, link := locktest.OpenLinked(t, "etcd://"+first.Address, options...)
	return locker, func(next *testserver.Server) { link.Redirect(next.Address) }
}

// bumpRevision does with writes what --bump-revision and --mark-compacted do, which etcd 3.4.23 lacks.
func bumpRevision(t *testing.T, client *clientv3.Client, above int64) {
	t.Helper()
	var revision int64
	for revision <= above {
		revision = locktest.Succeeds(client.Put(t.Context(), "bump", ""))(t).Header.Revision
	}
	locktest.Succeeds(client.Compact(t.Context(), revision))(t)
}

func TestRestoreUnderALiveLocker(t *testing.T) {
	t.Parallel()
	ctx, server := t.Context(), testserver.Etcd(t)
	// With this TTL, no keep-alive comes between the restore and the next Lock. A grace period would take as long.
	locker, move := openMovable(t, server, distlock.WithTTL(time.Hour), distlock.WithLockDelay(0))
	kept, job, released := locktest.Lock(t, locker, "kept"), locktest.Lock(t, locker, "job"), locktest.Lock(t, locker, "released")
	results := locker.Driver().Info().Results
	locktest.Must(t, results.Save(ctx, driver.Result{Key: "done", Value: []byte("value"), Token: 1, Keep: time.Hour}))
	restore := testserver.EtcdSnapshot(t, server)
	locktest.Must(t, errors.Join(job.Unlock(ctx), released.Unlock(ctx)))
	last := locktest.Cycle(t, locker, "job")
	later := locktest.Lock(t, locker, "later")
	locktest.Lasts(t, later, 200*time.Millisecond) // its watch starts

	restored := restore()
	bumpRevision(t, testserver.EtcdClient(t, restored), later.Token()/64+2)
	move(restored)
	server.Kill()

	if token := locktest.Lock(t, locker, "job").Token(); token <= last {
		t.Errorf("token %d came after %d", token, last)
	}
	other := locktest.Open(t, "etcd://"+restored.Address+"?lock_delay=0s")
	locktest.Cycle(t, other, "released")
	locktest.Lost(t, later, locktest.Timeout)
	locktest.Refused(t, other, "kept")
	locktest.Must(t, kept.Unlock(ctx))
	if value := locktest.Succeeds(results.Load(ctx, "done"))(t).Value; string(value) != "value" {
		t.Errorf("the result is %q", value)
	}
}

// A Locker with many holds renews most of them from a listing, which shows no revisions.
func TestRestoredKeyIsNotTakenForALaterHoldAmongMany(t *testing.T) {
	t.Parallel()
	ctx, server := t.Context(), testserver.Etcd(t)
	locker, move := openMovable(t, server, distlock.WithTTL(time.Hour))
	others, first := holdInDriver(t, locker, "other", 120), holdInDriver(t, locker, "job", 1)
	restore := testserver.EtcdSnapshot(t, server)
	locktest.Must(t, first[0].Release(ctx))
	second := holdInDriver(t, locker, "job", 1)
	restored := restore()
	bumpRevision(t, testserver.EtcdClient(t, restored), 130)
	move(restored)
	server.Kill()
	locktest.Eventually(t, "the Locker has reconnected", func() bool { return locker.Driver().Renew(ctx, others[:1])[0].Err == nil })
	for i, renewal := range locker.Driver().Renew(ctx, append(others, second...)) {
		if i < len(others) && renewal.Err != nil || i == len(others) && !errors.Is(renewal.Err, driver.ErrLost) {
			t.Errorf("renewal %d: %v", i, renewal.Err)
		}
	}
}

func TestStoreThatWentBack(t *testing.T) {
	t.Parallel()
	// Each returns a server that lacks what is written after it has been prepared.
	tests := map[string]func(*testing.T){}
	for name, prepare := range map[string]func(*testing.T, *testserver.Server) func() *testserver.Server{
		"restored without a bump": func(t *testing.T, old *testserver.Server) func() *testserver.Server {
			return testserver.EtcdSnapshot(t, old)
		},
		"empty": func(t *testing.T, _ *testserver.Server) func() *testserver.Server {
			return func() *testserver.Server { return testserver.Etcd(t) }
		},
	} {
		tests[name] = func(t *testing.T) {
			var log locktest.Log
			server, ttl := testserver.Etcd(t), distlock.WithTTL(3*time.Second)
			other, move := openMovable(t, server, ttl, log.Option())
			holder, link := locktest.OpenLinked(t, "etcd://"+server.Address, ttl)
			next := prepare(t, server)()
			for range 10 {
				locktest.Cycle(t, locktest.Open(t, "etcd://"+server.Address, ttl), "job")
			}
			lease := locktest.Lock(t, holder, "job")
			link.Blackhole()
			move(next)
			server.Kill()
			locktest.TakesOver(t, other, "job", lease)
			if !log.Has("grace period") || !log.Has("another etcd cluster") {
				t.Error("a warning is missing")
			}
			// With no Locker that has seen the earlier tokens, the clock keeps them rising.
			last := locktest.Cycle(t, other, "last")
			if token := locktest.Cycle(t, locktest.Open(t, "etcd://"+testserver.Etcd(t).Address), "last"); token <= last {
				t.Errorf("token %d came after %d", token, last)
			}
		}
	}
	locktest.Together(t, tests)
}

func TestRestartStartsNoGracePeriod(t *testing.T) {
	t.Parallel()
	server := testserver.Etcd(t)
	locker := locktest.Open(t, "etcd://"+server.Address+"?ttl=10m")
	locktest.Lock(t, locker, "held")
	server.Restart()
	locktest.Cycle(t, locker, "job")
}

func TestLongerPrefixBlocksNoName(t *testing.T) {
	t.Parallel()
	url := "etcd://" + testserver.Etcd(t).Address + "?prefix=app"
	locktest.Cycle(t, locktest.Open(t, url+"/jobs"), "job")
	locker := locktest.Open(t, url)
	locktest.Succeeds(locker.Mutex("jobs").TryLock(t.Context()))(t)
	if line := locktest.Succeeds(locker.Inspect(t.Context(), "jobs"))(t); len(line.Holders) != 1 || len(line.Waiters) != 0 {
		t.Errorf("%+v", line)
	}
}

func TestEndpointsOfTwoClustersAreRefused(t *testing.T) {
	t.Parallel()
	locker := locktest.Open(t, "etcd://"+testserver.Hosts([]*testserver.Server{testserver.Etcd(t), testserver.Etcd(t)}))
	var err error
	locktest.Eventually(t, "Lock fails", func() bool {
		err = locker.Do(locktest.Within(t, locktest.Timeout), "job", func(context.Context) error { return nil })
		return err != nil && !errors.Is(err, distlock.ErrLost)
	})
	if !strings.Contains(err.Error(), "two different etcd clusters") || errors.Is(err, distlock.ErrUnavailable) {
		t.Error(err)
	}
}

func TestLockerFollowsANameAwayFromAMemberWithNoLeader(t *testing.T) {
	t.Parallel()
	ctx, members := t.Context(), testserver.EtcdCluster(t, testserver.SystemEtcd)
	locker, move := openMovable(t, members[0], distlock.WithTTL(2*time.Second))
	reader, moveReader := openMovable(t, members[0], distlock.WithTTL(2*time.Second))
	last := locktest.Cycle(t, locker, "job")
	locktest.Must(t, locker.Driver().Info().Results.Save(ctx, driver.Result{Key: "done", Value: []byte("value"), Token: 1, Keep: time.Hour}))

	// The old member goes on running, but has no quorum. The name leads to a copy of the cluster.
	next := testserver.EtcdSnapshot(t, members[0])()
	members[1].Kill()
	members[2].Kill()
	move(next)
	moveReader(next)

	if token := locktest.Cycle(t, locker, "job"); token <= last {
		t.Errorf("token %d came after %d", token, last)
	}
	locktest.Eventually(t, "a Locker that only reads results follows too", func() bool {
		value, _ := reader.Driver().Info().Results.Load(locktest.Within(t, time.Second), "done")
		return string(value.Value) == "value"
	})

	// A name has two addresses, and the one that the Locker dials first is the old member's.
	var first atomic.Value
	locktest.Cycle(t, locktest.Open(t, "etcd://etcd.test", distlock.WithSetting(func(config *driver.Config) {
		config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			target := next
			if address != "etcd.test:2379" { // the bare name is dialled once, to see that the port is open
				first.CompareAndSwap(nil, address)
			}
			if address == "etcd.test:2379" || address == first.Load() {
				target = members[0]
			}
			return new(net.Dialer).DialContext(ctx, network, target.Address)
		}
	})), "job")
}
