package etcdlock_test

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/once"
)

func TestBatchesFitTheServersLimits(t *testing.T) {
	long := strings.Repeat("\xff", 1021)
	for _, limit := range []struct {
		flag, stem string
		names      int
	}{
		{"--max-txn-ops=64", "", 80},
		{"--max-txn-ops=3", "", 30},
		{"--max-txn-ops=128", long, 500},
		{"--max-request-bytes=65536", long, 100},
	} {
		t.Run(limit.flag, func(t *testing.T) {
			server := testserver.Etcd(t, limit.flag)
			locker, link := locktest.OpenLinked(t, "etcd://"+server.Address)
			client, bystander := testserver.EtcdClient(t, server), locktest.Lock(t, locker, "bystander")
			ctx, claims := locktest.Within(t, locktest.Timeout), newClaims(t, locker, limit.stem, limit.names)
			inBatches := func(step func(driver.Claim) error) {
				link.HoldRequests()
				failures := make(chan error, len(claims))
				for _, claim := range claims {
					go func() { failures <- step(claim) }()
				}
				locktest.Lasts(t, bystander, 200*time.Millisecond) // the requests gather behind the first
				link.Heal()
				for range claims {
					locktest.Must(t, <-failures)
				}
			}
			inBatches(func(claim driver.Claim) error {
				_, err := claim.Try(ctx, false)
				return err
			})
			if held := locktest.Succeeds(harness.Etcd("", client).Stored(ctx, "distlock"))(t); held != len(claims)+1 {
				t.Fatalf("%d keys for %d locks", held, len(claims)+1)
			}
			for _, renewal := range locker.Driver().Renew(ctx, claims) {
				locktest.Must(t, renewal.Err)
			}
			inBatches(func(claim driver.Claim) error { return claim.Release(ctx) })
			locktest.Must(t, bystander.Unlock(ctx))
			if left := locktest.Succeeds(harness.Etcd("", client).Stored(ctx, "distlock"))(t); left != 0 {
				t.Errorf("%d keys are left", left)
			}
		})
	}
}

func TestHandoverTakesTwoRequests(t *testing.T) {
	server := testserver.Etcd(t)
	counters := regexp.MustCompile(`(?m)^grpc_server_started_total\S*"etcdserverpb\.(?:KV|Lease)"\S* (\d+)`)
	locktest.HandoverTakesTwoRequests(t, locktest.Open(t, "etcd://"+server.Address+"?ttl=10m"), func() (total int) {
		for _, match := range counters.FindAllStringSubmatch(server.Ask("GET /metrics HTTP/1.0\r\n\r\n"), -1) {
			total += locktest.Succeeds(strconv.Atoi(match[1]))(t)
		}
		return total
	})
}

const smallQuota = "--quota-backend-bytes=1000000"

// fill writes until etcd raises its alarm. Large values are refused before the database has reached the quota, and small ones after.
func fill(t *testing.T, client *clientv3.Client, valueBytes int) {
	t.Helper()
	var err error
	for err == nil {
		_, err = client.Put(t.Context(), "filler", strings.Repeat("x", valueBytes))
	}
	if !errors.Is(err, rpctypes.ErrNoSpace) {
		t.Fatal(err)
	}
}

func TestFullStoreRefusesLocksAndStillReleases(t *testing.T) {
	t.Parallel()
	const attempts = 600
	for name, valueBytes := range map[string]int{"nearly at the quota": 1_000_000, "over the quota": 20_000} {
		t.Run(name, func(t *testing.T) {
			server := testserver.Etcd(t, smallQuota)
			var log locktest.Log
			client := testserver.EtcdClient(t, server)
			locker, link := locktest.OpenLinked(t, "etcd://"+server.Address, log.Option())
			lease := locktest.Lock(t, locker, "held")
			fill(t, client, valueBytes)
			_, err := locker.Mutex("job").Lock(locktest.Within(t, locktest.Timeout))
			if err == nil || errors.Is(err, distlock.ErrUnavailable) || !strings.Contains(err.Error(), "alarm disarm") {
				t.Errorf("Lock: %v", err)
			}
			link.Delay(5 * time.Millisecond) // so that the attempts travel in batches
			before := link.Requests()
			var refused sync.WaitGroup
			for i := range attempts {
				refused.Go(func() {
					if _, err := locker.Mutex(fmt.Sprint(i)).TryLock(t.Context()); err == nil {
						t.Error("a full etcd granted a lock")
					}
				})
			}
			refused.Wait()
			locktest.Must(t, lease.Unlock(t.Context()))
			locktest.Claims(t, harness.Etcd("", client).Claims, "held", 0)
			locktest.Eventually(t, "the Locker has sent all that it will", func() bool {
				sent := link.Requests()
				<-time.After(time.Second)
				return link.Requests() == sent
			})
			if locktest.Must(t, locker.Close()); log.Has("before the store confirmed") {
				t.Error("the refused claims were still being released")
			}
			if requests := link.Requests() - before; requests > attempts/2 {
				t.Errorf("%d attempts took %d requests", attempts, requests)
			}
		})
	}
}

// Each withdrawal writes the same key, so they would take a round trip each, and delay the holders' requests.
func TestFullStoreIsNotAskedForEachWithdrawal(t *testing.T) {
	t.Parallel()
	server := testserver.Etcd(t, smallQuota)
	locker, link := locktest.OpenLinked(t, "etcd://"+server.Address)
	locktest.Lock(t, locker, "held")
	fill(t, testserver.EtcdClient(t, server), 1_000_000)
	claims := newClaims(t, locker, "job", 60)
	var running sync.WaitGroup
	link.HoldRequests()
	for _, claim := range claims {
		running.Go(func() { _, _ = claim.Try(locktest.Within(t, 200*time.Millisecond), false) })
	}
	running.Wait()
	link.Heal()
	link.Delay(100 * time.Millisecond) // so that the withdrawals travel in batches
	before := link.Requests()
	for _, claim := range claims {
		running.Go(func() {
			locktest.Eventually(t, "the claim is released", func() bool { return claim.Release(t.Context()) == nil })
		})
	}
	running.Wait()
	if requests := link.Requests() - before; requests >= len(claims) {
		t.Errorf("%d withdrawals took %d requests", len(claims), requests)
	}
}

func TestUnansweredPutIsWithdrawnFromAFullStore(t *testing.T) {
	t.Parallel()
	ctx, server := t.Context(), testserver.Etcd(t, smallQuota)
	client := testserver.EtcdClient(t, server)
	locker, link := locktest.OpenLinked(t, "etcd://"+server.Address+"?ttl=9s")
	bystander := locktest.Lock(t, locker, "bystander") // it keeps the etcd lease alive
	claim := locktest.Succeeds(locker.Driver().NewClaim(driver.Request{Name: "job", ID: "job"}))(t)
	link.HoldRequests()
	if _, err := claim.Try(locktest.Within(t, 100*time.Millisecond), false); err == nil {
		t.Fatal("the put was answered")
	}
	deliver := link.Strand()
	fill(t, client, 1_000_000)
	locktest.Eventually(t, "the claim is released", func() bool { return claim.Release(ctx) == nil })

	locktest.Succeeds(client.AlarmDisarm(ctx, &clientv3.AlarmMember{}))(t)
	deliver()
	locktest.Eventually(t, "the put can no longer take effect", func() bool {
		return locktest.Succeeds(client.Get(ctx, "distlock/!withdrawn-", clientv3.WithPrefix()))(t).Count == 1
	})
	locktest.Claims(t, harness.Etcd("", client).Claims, "job", 0)
	locktest.Must(t, bystander.Unlock(ctx))
}

func TestLongBurstOfResultsSharesLeases(t *testing.T) {
	t.Parallel()
	const results = 500
	ctx, server, began := t.Context(), testserver.Etcd(t), time.Now()
	client, locker := testserver.EtcdClient(t, server), locktest.Open(t, "etcd://"+server.Address)
	var saving sync.WaitGroup
	for i := range results {
		saving.Go(func() {
			if _, err := once.Do(ctx, locker, fmt.Sprint(i), time.Hour, func(context.Context) ([]byte, error) { return nil, nil }); err != nil {
				t.Error(err)
			}
		})
	}
	saving.Wait()
	if leases := len(locktest.Succeeds(client.Leases(ctx))(t).Leases); leases > 1+9*int(1+time.Since(began).Seconds()) {
		t.Errorf("%d leases after %v", leases, time.Since(began))
	}
	for i := range 20 {
		locktest.Must(t, once.Forget(ctx, locker, fmt.Sprint(i)))
	}
	if left := locktest.Succeeds(client.Get(ctx, "distlock/!result:", clientv3.WithPrefix(), clientv3.WithCountOnly()))(t).Count; left != results-20 {
		t.Errorf("%d results are left", left)
	}
}

func TestLongManyPermitsAreCounted(t *testing.T) {
	t.Parallel()
	const permits = 600
	ctx, server := t.Context(), testserver.Etcd(t)
	lockers := []*distlock.Locker{locktest.Open(t, "etcd://"+server.Address), locktest.Open(t, "etcd://"+server.Address)}
	take := func(i int) (*distlock.Lease, error) { return lockers[i%2].Semaphore("job", permits).TryLock(ctx) }
	var leases []*distlock.Lease
	for i := range permits {
		leases = append(leases, locktest.Succeeds(take(i))(t))
	}
	for i := range lockers {
		if _, err := take(i); !errors.Is(err, distlock.ErrLocked) {
			t.Fatalf("one permit too many: %v", err)
		}
	}

	locktest.Must(t, leases[0].Unlock(ctx))
	locktest.Start(ctx, lockers[0], "job")
	locktest.Claims(t, harness.Etcd("", testserver.EtcdClient(t, server)).Claims, "job", permits)
	locktest.Must(t, leases[1].Unlock(ctx))
	if _, err := take(1); !errors.Is(err, distlock.ErrLocked) {
		t.Errorf("a permit passed a waiting writer: %v", err)
	}
}

// newClaims returns claims that the core does not know, so that a test decides what goes into one request.
func newClaims(t *testing.T, locker *distlock.Locker, stem string, count int) []driver.Claim {
	t.Helper()
	claims := make([]driver.Claim, count)
	for i := range claims {
		claims[i] = locktest.Succeeds(locker.Driver().NewClaim(driver.Request{Name: fmt.Sprint(stem, i), Listener: locktest.Deaf{}}))(t)
	}
	return claims
}

func holdInDriver(t *testing.T, locker *distlock.Locker, stem string, count int) []driver.Claim {
	t.Helper()
	claims := newClaims(t, locker, stem, count)
	for i, claim := range claims {
		if !locktest.Succeeds(claim.Try(locktest.Within(t, locktest.Timeout), false))(t).Held {
			t.Fatalf("name %d is taken", i)
		}
	}
	return claims
}
