package redislock_test

import (
	"errors"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

const login = "app:" + locktest.Secret + "@"

// grantDocumented gives the user app the rights in some rows of the table in docs/redis.md.
func grantDocumented(t *testing.T, servers []*testserver.Server, rows ...string) {
	t.Helper()
	page := string(locktest.Succeeds(os.ReadFile("../docs/redis.md"))(t))
	rules := "reset on >" + locktest.Secret
	for _, row := range rows {
		found := regexp.MustCompile(`(?m)^\| ` + row + ".*? \\| `(.*?)`").FindStringSubmatch(page)
		if found == nil {
			t.Fatalf("the docs list no rights for %q", row)
		}
		rules += " " + strings.NewReplacer("PREFIX", "distlock", `\|`, "|").Replace(found[1])
	}
	for _, server := range servers {
		locktest.Must(t, testserver.RedisClient(t, server).ACLSetUser(t.Context(), "app", strings.Fields(rules)...).Err())
	}
}

func useEverything(t *testing.T, url string) {
	t.Helper()
	ctx, locker, other := t.Context(), locktest.Open(t, url), locktest.Open(t, url)
	if !locker.Guarantees().Quiet {
		t.Error("waiters poll")
	}
	shareLocks(t, locker, other)
	if remember(t, locker, "key", "first"); remember(t, other, "key", "second") != "first" {
		t.Error("the function ran twice")
	}
	lease := locktest.Lock(t, locker, "broken")
	for line, err := range other.List(ctx, "broken") {
		locktest.Must(t, err)
		locktest.Must(t, other.Break(ctx, line.Holders[0]))
	}
	locktest.Lost(t, lease, locktest.Prompt)
}

func TestDocumentedRights(t *testing.T) {
	t.Parallel()
	t.Run("OneServer", func(t *testing.T) {
		t.Parallel()
		server := testserver.Redis(t)
		grantDocumented(t, []*testserver.Server{server}, "Locks", "Waking")
		useEverything(t, "redis://"+login+server.Address)

		demote(t, server)
		if err := locktest.OpenFails(t, "redis://"+login+server.Address, "replica", "primary"); errors.Is(err, distlock.ErrUnavailable) {
			t.Errorf("a mistake is reported as an outage: %v", err)
		}
	})
	t.Run("Sentinel", func(t *testing.T) {
		t.Parallel()
		group := testserver.RedisSentinel(t)
		grantDocumented(t, group.Nodes, "Locks", "Waking", "`replicas`")
		grantDocumented(t, group.Sentinels, "The Sentinels")
		useEverything(t, strings.Replace(group.URL(), "://", "://"+login, 1)+"?replicas=1&sentinel_username=app")
		for _, sentinel := range group.Sentinels {
			client := testserver.RedisClient(t, sentinel)
			locktest.Eventually(t, "both Lockers listen for a failover", func() bool {
				return len(regexp.MustCompile(`sub=1 .*user=app`).FindAllString(client.ClientList(t.Context()).Val(), -1)) == 2
			})
		}
	})
	t.Run("Cluster", func(t *testing.T) {
		t.Parallel()
		nodes := testserver.RedisCluster(t)
		url := "redis+cluster://" + login + testserver.Hosts(nodes)
		grantDocumented(t, nodes, "Locks", "Waking")
		_ = locktest.OpenFails(t, url, "+cluster|slots")
		for _, node := range nodes {
			_ = locktest.OpenFails(t, "redis://"+login+node.Address, "redis+cluster://")
		}
		grantDocumented(t, nodes, "Locks", "Waking", "`replicas`", "A Cluster")
		useEverything(t, url+"?replicas=1")
	})
}
