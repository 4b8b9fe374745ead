package redislock_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

func TestShortDeadlinesCostNoConnectionsOrTombstones(t *testing.T) {
	server := testserver.Redis(t)
	var dials atomic.Int32
	locker := locktest.Open(t, "redis://"+server.Address, distlock.WithSetting(func(config *driver.Config) {
		dial := config.Dial
		config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			dials.Add(1)
			return dial(ctx, network, address)
		}
	}))
	var callers sync.WaitGroup
	var gaveUp atomic.Int32
	for caller := range 32 {
		callers.Go(func() {
			random := rand.New(rand.NewPCG(1, uint64(caller)))
			for i := range 250 {
				ctx, cancel := context.WithTimeout(t.Context(), time.Duration(random.Int64N(int64(2*time.Millisecond))))
				if locker.Do(ctx, fmt.Sprint(caller, "-", i), func(context.Context) error { return nil }) != nil {
					gaveUp.Add(1)
				}
				cancel()
			}
		})
	}
	callers.Wait()
	locktest.Must(t, locker.Close())
	// A release that overtakes a stalled batch still needs a tombstone.
	tombstones := testserver.RedisClient(t, server).Keys(t.Context(), "*:withdrawn:*").Val()
	if gaveUp.Load() == 0 || dials.Load() > 8 || len(tombstones) > 32 {
		t.Errorf("%d callers gave up, which cost %d connections and %d tombstones", gaveUp.Load(), dials.Load(), len(tombstones))
	}
}

func TestCycleTakesTwoRequests(t *testing.T) {
	locker, link := locktest.OpenLinked(t, "redis://"+testserver.Redis(t).Address)
	locktest.Cycle(t, locker, "loads the scripts")
	before := link.Requests()
	for range 20 {
		locktest.Cycle(t, locker, "job")
		locktest.Must(t, locktest.Succeeds(locker.RWMutex("job").RLock(t.Context()))(t).Unlock(t.Context()))
	}
	if sent := link.Requests() - before; sent >= 90 { // a slow run also looks at the marker
		t.Errorf("40 cycles took %d requests", sent)
	}
}

func TestWakeUpCarriesTheToken(t *testing.T) {
	server := testserver.Redis(t)
	url := "redis://" + server.Address
	holder := locktest.Open(t, url)
	other, link := locktest.OpenLinked(t, url)
	lease := locktest.Lock(t, holder, "job")
	waiter := locktest.Start(t.Context(), other, "job")
	locktest.Claims(t, harness.Redis(url, testserver.RedisClient(t, server)).Claims, "job", 2)
	before := link.Requests()
	locktest.Must(t, lease.Unlock(t.Context()))
	next := locktest.Granted(t, waiter, locktest.Timeout)
	sent := link.Requests() - before
	shown := locktest.Succeeds(holder.Inspect(t.Context(), "job"))(t).Holders[0].Token
	if sent != 0 || next.Token() <= lease.Token() || shown != next.Token() {
		t.Errorf("token %d came after %d, is shown as %d, and took %d requests", next.Token(), lease.Token(), shown, sent)
	}
	locktest.Must(t, next.Unlock(t.Context()))
}

func TestHeldSinceIsTheTimeOfTheGrant(t *testing.T) {
	t.Parallel()
	servers := startQuorum(t)
	tests := map[string]func(*testing.T){}
	for name, url := range map[string]string{
		"single": "redis://" + servers[0].Address + "?prefix=single",
		"quorum": harness.Quorum(t, servers, "prefix=quorum").URL,
		"move":   "redis://" + servers[0].Address + "?prefix=move -> redis://" + servers[1].Address + "?prefix=move",
	} {
		tests[name] = func(t *testing.T) {
			ctx, holder, other := locktest.Within(t, locktest.Timeout), locktest.Open(t, url), locktest.Open(t, url, distlock.WithTTL(3*time.Second))
			job := other.RWMutex("job")
			for _, lock := range []func(context.Context) (*distlock.Lease, error){job.Lock, job.RLock} {
				inspect := func() []driver.Claimant {
					return locktest.Succeeds(holder.Driver().Info().Inspector.Inspect(ctx, "job"))(t)
				}
				lease, granted := locktest.Lock(t, holder, "job"), make(chan locktest.Outcome, 1)
				go func() {
					next, err := lock(ctx)
					granted <- locktest.Outcome{Lease: next, Err: err}
				}()
				locktest.Eventually(t, "the waiter has waited for a while", func() bool {
					line := inspect()
					return len(line) == 2 && line[1].HeldSince.IsZero() && time.Since(line[1].Since) > 100*time.Millisecond
				})
				released := time.Now().Truncate(time.Millisecond)
				locktest.Must(t, lease.Unlock(ctx))
				next := locktest.Granted(t, granted, locktest.Timeout)
				locktest.Lasts(t, next, 1500*time.Millisecond) // a renewal comes after a second
				if since := inspect()[0].HeldSince; since.Before(released) || time.Since(since) < 1200*time.Millisecond {
					t.Errorf("a lock that was handed over at %v is held since %v", released, since)
				}
				locktest.Must(t, next.Unlock(ctx))
			}
		}
	}
	locktest.Together(t, tests)
}
