package etcdlock_test

import (
	"context"
	"errors"
	"net"
	"strings"
	"sync"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

func TestRaiseCoversQueuedClaimsAndSkipsFewNumbers(t *testing.T) {
	t.Parallel()
	for name, setup := range map[string]struct{ flag, prefix, offsetKey string }{
		"prefix":           {"--max-txn-ops=128", "distlock", "distlock/!offset"},
		"empty prefix":     {"--max-txn-ops=128", "", "distlock-offset"},
		"three operations": {"--max-txn-ops=3", "distlock", "distlock/!offset"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, server := t.Context(), testserver.Etcd(t, setup.flag)
			root := enableAuth(t, server, map[string][]string{"distlock": {"distlock/"}, "": {"job0/", "distlock-"}}[setup.prefix]...)
			url := "etcd://app:" + locktest.Secret + "@" + server.Address + "?lock_delay=0s&prefix=" + setup.prefix // so that Open raises nothing
			locker, tokens := locktest.Open(t, url), locktest.Open(t, url).Driver().Info().Tokens
			raise := func(above int64) int64 { return locktest.Succeeds(tokens.Raise(ctx, above))(t) }
			stored := func() *clientv3.GetResponse { return locktest.Succeeds(root.Get(ctx, setup.offsetKey))(t) }

			var queue []driver.Claim
			for range 5 {
				queue = append(queue, newClaims(t, locker, "job", 1)...)
				locktest.Succeeds(queue[len(queue)-1].Try(ctx, true))(t)
			}
			last := locktest.Succeeds(queue[0].Try(ctx, true))(t).Sequence
			if highest := raise(0); highest < last || stored().Count != 0 {
				t.Fatalf("a read gave %d after %d, and left %v", highest, last, stored().Kvs)
			}
			// The first number is below the revision, but above the revision at which the next claim queued.
			for i, above := range []int64{last + 3, 1 << 50, 1<<50 + 2, 1 << 51} {
				locktest.Must(t, queue[i].Release(ctx))
				level := max(raise(0), above)
				raise(above)
				status := locktest.Succeeds(queue[i+1].Try(ctx, true))(t)
				if got := status.Sequence; !status.Held || got <= max(above, last) || got > level+1 || raise(0) < got {
					t.Fatalf("%+v came after %d and a raise above %d", status, last, above)
				}
				last = status.Sequence
			}
			before := stored().Header.Revision
			raise(last - 1)
			if after := stored(); after.Header.Revision != before || len(after.Kvs[0].Value) != 19 || after.Kvs[0].Lease != 0 {
				t.Errorf("revision %d became %d, with %v", before, after.Header.Revision, after.Kvs)
			}
			locktest.Must(t, queue[4].Release(ctx))
			if token := locktest.Cycle(t, locker, "job0"); token != (last+2)*64 {
				t.Errorf("token %d came after the sequence %d", token, last)
			}
		})
	}
}

func TestTokensRiseAmongRaises(t *testing.T) {
	t.Parallel()
	ctx, url := locktest.Within(t, 4*locktest.Timeout), "etcd://"+testserver.Etcd(t).Address
	var (
		group sync.WaitGroup
		mu    sync.Mutex
		floor = map[string]int64{} // what the next token of each name must exceed
	)
	for range 3 {
		locker := locktest.Open(t, url)
		for _, name := range []string{"a", "b", "c"} { // Several names make batches.
			group.Go(func() {
				for i := range int64(30) {
					lease, err := locker.Mutex(name).Lock(ctx)
					if err != nil {
						t.Error(err)
						return
					}
					mu.Lock()
					if lease.Token() <= floor[name] {
						t.Errorf("token %d came after %d", lease.Token(), floor[name])
					}
					above := lease.Token()/64 + i%4*i
					floor[name] = above * 64
					mu.Unlock()
					_, err = locker.Driver().Info().Tokens.Raise(ctx, above)
					if err = errors.Join(err, lease.Unlock(ctx)); err != nil {
						t.Error(err)
					}
				}
			})
		}
	}
	group.Wait()
}

func TestInspectionShowsTheTrueTokenAfterRaises(t *testing.T) {
	locktest.Timed(t, func(t *testing.T) {
		ctx, server := t.Context(), testserver.Etcd(t)
		url, claims := "etcd://"+server.Address+"?ttl=3s", harness.Etcd("", testserver.EtcdClient(t, server)).Claims
		operator := locktest.Open(t, url)
		shown := func() distlock.Claimant { return locktest.Succeeds(operator.Inspect(ctx, "job"))(t).Holders[0] }
		becomesAndStaysKnown := func(lease *distlock.Lease, label string) {
			locktest.Eventually(t, "the token is shown", func() bool {
				token := shown().Token
				if token != 0 && token != lease.Token() {
					t.Fatalf("%d is shown for %d", token, lease.Token())
				}
				return token != 0
			})
			locktest.Must(t, operator.RaiseTokens(ctx, lease.Token()*2))
			if holder := shown(); holder.Token != lease.Token() || holder.Owner != label {
				t.Fatalf("%+v is shown for %d", holder, lease.Token())
			}
		}
		first := locktest.Succeeds(locktest.Open(t, url).Mutex("job", distlock.WithLabel("first")).Lock(ctx))(t)
		next := locktest.Start(ctx, locktest.Open(t, url, distlock.WithOwner("second")), "job")
		locktest.Claims(t, claims, "job", 2)
		locktest.Must(t, operator.RaiseTokens(ctx, first.Token()+1e9))
		becomesAndStaysKnown(first, "first")
		locktest.Must(t, first.Unlock(ctx))
		second := locktest.Granted(t, next, locktest.Timeout)
		becomesAndStaysKnown(second, "second")
		locktest.Must(t, operator.Break(ctx, shown()))
		locktest.Lost(t, second, locktest.Timeout)
	})
}

func TestDamagedOffsetIsRefused(t *testing.T) {
	t.Parallel()
	ctx, server := locktest.Within(t, locktest.Timeout), testserver.Etcd(t)
	locker := locktest.Open(t, "etcd://"+server.Address)
	locktest.Succeeds(testserver.EtcdClient(t, server).Put(ctx, "distlock/!offset", "5000"))(t)
	_, err := locker.Mutex("job").Lock(ctx)
	for _, err := range []error{err, locker.RaiseTokens(ctx, 1e6)} {
		if err == nil || !strings.Contains(err.Error(), `"distlock/!offset"`) {
			t.Errorf("got %v", err)
		}
	}
}

func TestLazyConnectChecksOnlyTheURL(t *testing.T) {
	url := "etcd://" + testserver.UnusedAddress(t) + "?connect=lazy"
	_ = locktest.OpenFails(t, url+"&cacert=ca.pem", "tls_ca")
	locker := locktest.Open(t, url, distlock.WithSetting(func(config *driver.Config) {
		config.Dial = func(context.Context, string, string) (net.Conn, error) {
			t.Error("Open dialled")
			return nil, net.ErrClosed
		}
	}))
	// Any request on this client would panic.
	client := clientv3.NewCtxClient(t.Context())
	client.KV, client.Lease, client.Watcher = struct{ clientv3.KV }{}, struct{ clientv3.Lease }{}, struct{ clientv3.Watcher }{}
	if own := openOn(t, client, distlock.WithLazyConnect()); !locker.Guarantees().Fencing || own.Guarantees() != locker.Guarantees() {
		t.Errorf("%+v and %+v", locker.Guarantees(), own.Guarantees())
	}
}
