package zklock_test

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/go-zookeeper/zk"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

// high is about the Unix time in microseconds, as a sequence of Redis is.
const high = 1 << 51

func raise(t *testing.T, locker *distlock.Locker, above int64) (highest int64) {
	t.Helper()
	return locktest.Succeeds(locker.Driver().Info().Tokens.Raise(t.Context(), above))(t)
}

func justAbove(t *testing.T, token, sequence int64) {
	t.Helper()
	if got := token / 64; got <= sequence || got > sequence+100 {
		t.Errorf("sequence %d after a raise to %d", got, sequence)
	}
}

func newClaim(t *testing.T, locker *distlock.Locker, name string) driver.Claim {
	return locktest.Succeeds(locker.Driver().NewClaim(driver.Request{Name: name, ID: format.NewClaimID(), Listener: locktest.Deaf{}}))(t)
}

func TestRaise(t *testing.T) {
	server := testserver.ZooKeeper(t)
	client, url := testserver.ZooKeeperClient(t, server), "zk://"+server.Address
	claims := harness.ZooKeeper(url, "", client).Claims

	t.Run("CountsAtOnceInOtherLockers", func(t *testing.T) {
		for _, url := range []string{url + "/a/b", url + "/c?prefix=", url + "?prefix="} {
			a, b := locktest.Open(t, url), locktest.Open(t, url)
			if token := locktest.Cycle(t, a, "/x/job"); raise(t, b, 0) < token/64 {
				t.Errorf("%s: the highest sequence is below that of token %d", url, token)
			}
			for _, above := range []int64{high, high + 1000} {
				raise(t, b, above)
				raise(t, b, 5)
				token := locktest.Cycle(t, a, "/x/job")
				justAbove(t, token, above)
				justAbove(t, raise(t, b, 0)*64, token/64)
			}
		}
	})
	t.Run("StoresOneNumber", func(t *testing.T) {
		locker := locktest.Open(t, url+"?prefix=format&lock_delay=0s") // so that Open raises nothing
		zxid := raise(t, locker, 0)
		if children, _, _ := client.Children("/format"); len(children) != 0 {
			t.Errorf("a read stored %q", children)
		}
		raise(t, locker, high)
		data, _, err := client.Get("/format/!tokens")
		locktest.Must(t, err)
		var offset int64
		locktest.Succeeds(fmt.Sscanf(string(data), "%d", &offset))(t)
		justAbove(t, (high-offset)*64, zxid)
		for line, err := range locker.List(t.Context(), "") {
			t.Errorf("List shows %+v, %v", line, err)
		}
		locktest.Succeeds(client.Set("/format/!tokens", []byte("damaged"), -1))(t)
		failsWith(t, locker, "/format/!tokens")
	})
	t.Run("CoversAWaiterAndKeepsTheHoldersToken", func(t *testing.T) {
		a, b := locktest.Open(t, url), locktest.Open(t, url)
		lease := locktest.Lock(t, a, "job")
		waiter := locktest.Start(t.Context(), b, "job")
		locktest.Claims(t, claims, "job", 2)
		raise(t, a, high)
		locktest.Eventually(t, "Inspect shows the token", func() bool {
			return locktest.Succeeds(b.Inspect(t.Context(), "job"))(t).Holders[0].Token == lease.Token()
		})
		locktest.Must(t, lease.Unlock(t.Context()))
		justAbove(t, locktest.Granted(t, waiter, locktest.Timeout).Token(), high)
	})
	t.Run("CoversAWaiterWhoseTurnHasCome", func(t *testing.T) {
		a, b := locktest.Open(t, url+"?prefix=turn"), locktest.Open(t, url+"?prefix=turn")
		lease, waiter := locktest.Lock(t, a, "job"), newClaim(t, b, "job")
		locktest.Succeeds(waiter.Try(t.Context(), true))(t)
		locktest.Must(t, lease.Unlock(t.Context()))
		above := locktest.Cycle(t, a, "another") / 64 // The zxid has passed it already.
		raise(t, a, above)
		justAbove(t, locktest.Succeeds(waiter.Try(t.Context(), true))(t).Sequence*64, above)
	})
	t.Run("CountsAfterAReconnection", func(t *testing.T) {
		a, link := locktest.OpenLinked(t, url+"?prefix=cut")
		b := locktest.Open(t, url+"?prefix=cut")
		for above := int64(high); above < high+3000; above += 1000 {
			link.Cut()
			waiter := locktest.Start(t.Context(), a, fmt.Sprint(above))
			raise(t, b, above)
			link.Heal()
			justAbove(t, locktest.Granted(t, waiter, locktest.Timeout).Token(), above)
		}
	})
	t.Run("DoesNotLiftAHoldThatWasBroken", func(t *testing.T) {
		a, link := locktest.OpenLinked(t, url+"?prefix=broken")
		b := locktest.Open(t, url+"?prefix=broken")
		first := newClaim(t, a, "job")
		raise(t, b, high) // The Locker must now read the offset after it has seen its turn.
		locktest.Succeeds(client.Create("/broken/job", nil, 0, zk.WorldACL(zk.PermAll)))(t)
		link.Delay(200 * time.Millisecond)
		before, answer := link.Requests(), make(chan driver.Status)
		go func() { status, _ := first.Try(t.Context(), false); answer <- status }()
		locktest.Eventually(t, "the offset is asked for", func() bool { return link.Requests() >= before+3 })
		locktest.Must(t, b.Break(t.Context(), locktest.Succeeds(b.Inspect(t.Context(), "job"))(t).Holders[0]))
		locktest.Lock(t, b, "job")
		raise(t, b, high+1000)
		link.Heal()
		if status := <-answer; status.Held && status.Sequence > high+1000 {
			t.Errorf("the broken hold has sequence %d, above that of the next holder", status.Sequence)
		}
	})
	t.Run("ByManyHoldersAtOnce", func(t *testing.T) {
		var (
			running sync.WaitGroup
			mu      sync.Mutex
			floors  [3]int64
		)
		began := time.Now()
		for range 3 {
			locker := locktest.Open(t, url+"?prefix=many")
			for name := range floors {
				running.Go(func() {
					for range 20 {
						if err := holdAndRaise(t, locker, fmt.Sprint(name), func(sequence int64) int64 {
							mu.Lock()
							defer mu.Unlock()
							if sequence <= floors[name] {
								t.Errorf("sequence %d after %d", sequence, floors[name])
							}
							floors[name] = max(sequence, high+time.Since(began).Microseconds())
							return floors[name]
						}); err != nil {
							t.Error(err)
						}
					}
				})
			}
		}
		running.Wait()
		if over := raise(t, locktest.Open(t, url+"?prefix=many"), 0) - high - time.Since(began).Microseconds(); over > 2000 {
			t.Errorf("the raises overshot by %d", over)
		}
	})
	t.Run("NeedsRightsThatALockDoesNot", func(t *testing.T) {
		restrict(t, server)
		login := "zk://app:" + locktest.Secret + "@" + server.Address
		owner := locktest.Open(t, login+"/app?acl=creator")
		raise(t, owner, high)
		raise(t, owner, high+1000)
		justAbove(t, locktest.Cycle(t, owner, "job"), high+1000)
		_, _, err := client.Get("/app/distlock/!tokens") // This client has no login.
		locktest.Must(t, err)

		_ = locktest.OpenFails(t, login+"?prefix=", "ACL", "lock_delay=0s")
		locker := locktest.Open(t, login+"?prefix=&lock_delay=0s")
		locktest.Cycle(t, locker, "/app/job")
		if err := locker.RaiseTokens(t.Context(), 2*high*64); err == nil || errors.Is(err, distlock.ErrUnavailable) || !strings.Contains(err.Error(), "ACL") {
			t.Errorf("a raise above the user's rights: %v", err)
		}
	})
}

// holdAndRaise does what a move does: it takes a lock, and raises the store to what next returns while it holds.
func holdAndRaise(t *testing.T, locker *distlock.Locker, name string, next func(sequence int64) int64) error {
	ctx, claim := locktest.Within(t, locktest.Timeout), newClaim(t, locker, name)
	status, err := claim.Try(ctx, true)
	for err == nil && !status.Held {
		status, err = claim.Try(ctx, true)
	}
	if err == nil {
		err = locker.Driver().Info().Tokens.RaiseName(ctx, claim, next(status.Sequence))
	}
	return errors.Join(err, claim.Release(ctx))
}
