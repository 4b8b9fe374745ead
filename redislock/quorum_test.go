package redislock_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/conformance"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/faultnet"
	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/once"
)

func startQuorum(t *testing.T) []*testserver.Server {
	return []*testserver.Server{testserver.Redis(t), testserver.Redis(t), testserver.Redis(t)}
}

func TestQuorumConformance(t *testing.T) {
	conformance.Run(t, harness.Quorum(t, startQuorum(t), ""))
}

func TestTopologyQuorumWithAServerDown(t *testing.T) {
	// Two checks delete a result, which a quorum refuses while a server is down. Only a flag can leave them out.
	const deletions = "WithAServerDown/Results/^(DeleteSparesANewerResult|ForgottenResultIsMadeAgain)"
	locktest.Slow(t)
	if flag.Lookup("test.skip").Value.String() != deletions {
		again := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$", "-test.skip="+deletions)
		if output, err := again.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, output)
		}
		return
	}
	servers := startQuorum(t)
	servers[0].Kill()
	suite := harness.Quorum(t, servers[1:], "")
	suite.URL = harness.Quorum(t, servers, "").URL
	conformance.Run(t, suite)
}

func TestQuorumTokensRiseWhicheverMinorityIsOut(t *testing.T) {
	locktest.Timed(t, func(t *testing.T) {
		servers := startQuorum(t)
		url := harness.Quorum(t, servers, "lock_delay=0s").URL
		// One counter is far ahead of the clock, which would otherwise keep tokens rising by itself.
		locker := locktest.Open(t, url, distlock.WithTTL(2*time.Second))
		const ahead = 1 << 52
		locktest.Must(t, testserver.RedisClient(t, servers[0]).Set(t.Context(), "distlock:%{0}:sequence", ahead, 0).Err())
		last := int64(ahead * 64)
		for _, out := range []int{2, 0, 1, 2} {
			servers[out].Freeze()
			for _, l := range []*distlock.Locker{locker, locktest.Open(t, url, distlock.WithTTL(2*time.Second))} {
				token := locktest.Cycle(t, l, "job")
				if token <= last {
					t.Fatalf("without server %d, token %d came after %d", out, token, last)
				}
				last = token
			}
			servers[out].Thaw()
		}
	})
}

func TestQuorumLeaseOutlivesOneRestartAfterAnother(t *testing.T) {
	locktest.Timed(t, func(t *testing.T) {
		servers := startQuorum(t)
		servers[2].Kill()
		url := harness.Quorum(t, servers, "ttl=2s").URL
		holder, other := locktest.Open(t, url), locktest.Open(t, url)
		lease := locktest.Lock(t, holder, "job")
		waiter := locktest.Start(t.Context(), other, "job")
		servers[2].Start()
		for _, i := range []int{2, 0, 1} {
			if i != 2 {
				servers[i].Restart()
			}
			client := testserver.RedisClient(t, servers[i])
			locktest.Eventually(t, "the holder takes the empty server", func() bool {
				return strings.HasSuffix(client.Get(t.Context(), "distlock:job").Val(), fmt.Sprint(":", lease.Token()/64))
			})
		}
		if locktest.Lasts(t, lease, time.Second); len(waiter) > 0 {
			t.Fatalf("the waiter stopped waiting: %+v", <-waiter)
		}
		servers[0].Kill()
		servers[1].Kill()
		locktest.Lost(t, lease, locktest.Prompt)
		if err := other.Ping(t.Context()); !errors.Is(err, distlock.ErrUnavailable) {
			t.Errorf("Ping without a majority: %v", err)
		}
	})
}

// Connecting takes many round trips, so it may take several times as long as one request is allowed to.
func TestQuorumOpensOverASlowLink(t *testing.T) {
	t.Parallel()
	link := locktest.Succeeds(faultnet.New())(t)
	t.Cleanup(link.Close)
	link.Delay(150 * time.Millisecond)
	url := harness.Quorum(t, startQuorum(t), "ttl=2s").URL
	locker := locktest.Open(t, url, distlock.WithSetting(func(config *driver.Config) { config.Dial = link.Dial }))
	link.Heal()
	locktest.Cycle(t, locker, "job")
}

func TestOpenAndForgetAwaitAServerThatAnswersAfterTheMajority(t *testing.T) {
	locktest.Timed(t, func(t *testing.T) {
		servers, link := startQuorum(t), locktest.Succeeds(faultnet.New())(t)
		t.Cleanup(link.Close)
		listener := locktest.Succeeds(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))(t)
		t.Cleanup(func() { _ = listener.Close() })
		link.Delay(20 * time.Millisecond)
		go link.Serve(listener, servers[0].Address)
		quorum := "redis+quorum://" + listener.Addr().String() + ","

		_ = locktest.OpenFails(t, quorum+testserver.Hosts(servers[:2]), "same server")
		url := quorum + testserver.Hosts(servers[1:]) + "?lock_delay=0s"
		_ = locktest.OpenFails(t, "redis://"+servers[0].Address+" -> "+url, "prefix of its own")

		locker := locktest.Open(t, url)
		link.Delay(200 * time.Millisecond)
		locktest.Succeeds(once.Do(t.Context(), locker, "key", time.Hour, func(context.Context) ([]byte, error) { return nil, nil }))(t)
		locktest.Must(t, once.Forget(locktest.Within(t, locktest.Prompt), locker, "key"))
	})
}

func TestQuorumRefusesWhatItCannotKeep(t *testing.T) {
	t.Parallel()
	servers := startQuorum(t)
	_ = locktest.OpenFails(t, "redis+quorum://"+testserver.Hosts(servers[:2]), "three or more")
	_ = locktest.OpenFails(t, "redis+quorum://"+testserver.Hosts(servers)+","+servers[0].Address, "different servers")
	_ = locktest.OpenFails(t, "redis+quorum://"+testserver.Hosts(servers)+"?lock_delay=5s&connect=lazy", "longest TTL")

	locker := locktest.Open(t, "Valkey+Quorum://"+testserver.Hosts(servers)+"?lock_delay=0s")
	if g := locker.Guarantees(); g.Fair || g.Permits || !g.Fencing || !g.Readers {
		t.Errorf("it declares %+v", g)
	}
	made := func(context.Context) ([]byte, error) { return []byte("first"), nil }
	locktest.Succeeds(once.Do(t.Context(), locker, "key", time.Hour, made))(t)
	servers[0].Kill()
	for range 2 {
		if err := once.Forget(locktest.Within(t, time.Second), locker, "key"); !errors.Is(err, distlock.ErrUnavailable) {
			t.Errorf("Forget, which a server that is down could undo: %v", err)
		}
	}
	servers[1].Kill()
	if err := locktest.OpenFails(t, "redis+quorum://"+testserver.Hosts(servers)); !errors.Is(err, distlock.ErrUnavailable) {
		t.Errorf("without a majority: %v", err)
	}
}
