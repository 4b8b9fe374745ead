package zklock_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/go-zookeeper/zk"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

func TestRequests(t *testing.T) {
	server := testserver.ZooKeeper(t, testserver.ZooKeeperNoReaping, "-Djute.maxbuffer=100000")
	client, url := testserver.ZooKeeperClient(t, server), "zk://"+server.Address+"?ttl=60s&max_path_bytes=49000"
	create := func(t *testing.T, node, data string, rights int32) {
		locktest.Succeeds(client.Create(node, []byte(data), 0, zk.WorldACL(rights)))(t)
	}
	// warm makes the parents of names, which stay from their second use.
	warm := func(t *testing.T, locker *distlock.Locker, prefix string, names int) {
		for range 2 {
			unlockAll(t, locktest.GrantedAll(t, locktest.StartAll(t, locker, prefix, names)))
		}
	}
	create(t, "/distlock", "", zk.PermAll)

	t.Run("OfACycle", func(t *testing.T) {
		create(t, "/distlock/empty", "", zk.PermAll)
		create(t, "/distlock/data", "precious", zk.PermAll)
		create(t, "/distlock/closed", "", zk.PermAll&^zk.PermWrite)
		create(t, "/foreign", "", zk.PermAll)
		for _, c := range []struct {
			params, name string
			requests     int
		}{{"", "empty", 2}, {"", "data", 3}, {"", "closed", 3}, {"&prefix=", "/foreign", 3}} {
			locker, link := locktest.OpenLinked(t, url+c.params)
			locktest.Cycle(t, locker, c.name)
			locktest.Cycle(t, locker, c.name)
			before, claim := link.Requests(), newClaim(t, locker, c.name)
			if status := locktest.Succeeds(claim.Try(t.Context(), false))(t); !status.Held {
				t.Errorf("%s is not free", c.name)
			}
			locktest.Must(t, claim.Release(t.Context()))
			if sent := link.Requests() - before; sent != c.requests {
				t.Errorf("%s: %d requests, want %d", c.name, sent, c.requests)
			}
		}
		for _, node := range []string{"/distlock/data", "/foreign"} {
			if _, stat, err := client.Get(node); err != nil || stat.Version != 0 {
				t.Errorf("%s was written: %+v, %v", node, stat, err)
			}
		}
	})
	t.Run("OfAHandover", func(t *testing.T) {
		locker, link := locktest.OpenLinked(t, url)
		locktest.HandoverTakesTwoRequests(t, locker, link.Requests)
	})
	t.Run("OfAWaitersHeartbeat", func(t *testing.T) {
		locker, link := locktest.OpenLinked(t, url)
		lease, waiter := locktest.Lock(t, locktest.Open(t, url), "awaited"), newClaim(t, locker, "awaited")
		locktest.Eventually(t, "the holder has written to its node", func() bool {
			return locktest.Succeeds(locker.Inspect(t.Context(), "awaited"))(t).Holders[0].Token != 0
		})
		try := func() driver.Status { return locktest.Succeeds(waiter.Try(t.Context(), true))(t) }
		try()
		if before := link.Requests(); try().Held || link.Requests() != before {
			t.Errorf("it holds, or sent %d requests while nothing changed", link.Requests()-before)
		}
		locktest.Must(t, lease.Unlock(t.Context()))
		locktest.Eventually(t, "the waiter holds", func() bool { return try().Held })
	})
	t.Run("OfAnInspectionDoNotGrowWithTheHolders", func(t *testing.T) {
		holder, readers := locktest.Open(t, url), make([]*distlock.Lease, 20)
		for i := range readers {
			readers[i] = locktest.Succeeds(holder.RWMutex("members").RLock(t.Context()))(t)
		}
		locker, link := locktest.OpenLinked(t, url)
		shown := func() int { return len(locktest.Succeeds(locker.Inspect(t.Context(), "members"))(t).Holders) }
		locktest.Eventually(t, "an inspection is a sync and a listing", func() bool {
			before := link.Requests()
			return shown() == len(readers) && link.Requests()-before == 2
		})
		unlockAll(t, readers[1:])
		if left := shown(); left != 1 {
			t.Errorf("%d readers are shown, and one is left", left)
		}
		unlockAll(t, readers[:1])
	})
	t.Run("ThatIsRefusedFailsAlone", func(t *testing.T) {
		locker, link := locktest.OpenLinked(t, url)
		warm(t, locker, "good-", 5)
		warm(t, locker, "bad-", 1)
		locktest.Succeeds(client.SetACL("/distlock/bad-0", zk.WorldACL(zk.PermRead), -1))(t)
		locktest.FailsAlone(t, locker, link, "bad-0")
	})
	t.Run("OnOneNameInOneBatchGiveOneHold", func(t *testing.T) {
		locker, link := locktest.OpenLinked(t, url)
		warm(t, locker, "same-", 2)
		link.Delay(50 * time.Millisecond)
		locktest.Start(t.Context(), locker, "same-1")
		locktest.Eventually(t, "a batch is in flight", func() bool { return link.Pending() > 0 })
		held := make(chan bool)
		for range 8 {
			claim := newClaim(t, locker, "same-0")
			go func() { status, err := claim.Try(t.Context(), false); held <- status.Held || err != nil }()
		}
		holders := 0
		for range 8 {
			if <-held {
				holders++
			}
		}
		if holders != 1 {
			t.Errorf("%d of the claims hold or failed", holders)
		}
	})
	t.Run("StayWithinWhatTheServerTakes", func(t *testing.T) {
		locker, link := locktest.OpenLinked(t, url)
		label, name := distlock.WithLabel(strings.Repeat("\x00", 256)), "large-" // 1,536 bytes in JSON
		warm(t, locker, name, 100)
		link.Delay(50 * time.Millisecond)
		results := make(chan error)
		for i := range 100 {
			go func() {
				lease, err := locker.Mutex(fmt.Sprint(name, i), label).TryLock(t.Context())
				locktest.UnlockAtClose(lease)
				results <- err
			}()
		}
		for range 100 {
			locktest.Must(t, <-results)
		}
		if line := locktest.Succeeds(locker.Inspect(t.Context(), name+"0"))(t); len(line.Holders[0].Owner) != 256 {
			t.Errorf("the label is shown as %q", line.Holders[0].Owner)
		}
	})
}
