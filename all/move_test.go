package all_test

import (
	"context"
	"errors"
	"testing"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/conformance"
	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/redislock"
)

func moveBetween(t *testing.T, from, to string) conformance.Harness {
	return harness.Move(harness.Stores()[from](t).Harness, harness.Stores()[to](t).Harness)
}

func TestTopologyMoveFromRedisToEtcd(t *testing.T) {
	conformance.Run(t, moveBetween(t, "redis", "etcd"))
}

func TestTopologyMoveFromZooKeeperToRedis(t *testing.T) {
	conformance.Run(t, moveBetween(t, "zookeeper", "redis"))
}

// movesWithin has a store take the old and the new side of a move with another prefix of itself.
func movesWithin(t *testing.T, url string) {
	old, next := url+"&prefix=old", url+"&prefix=new"
	tokensRiseThroughEveryStep(t, old, next)
	locktest.Contend(t, []*distlock.Locker{locktest.Open(t, old+" -> "+next), locktest.Open(t, next+"->"+old+"&connect=lazy")}, "job", 10)
	_ = locktest.OpenFails(t, old+" -> "+old+"&ttl=10s", "nothing to move")
}

func TestMoveBetweenKinds(t *testing.T) {
	t.Parallel()
	redis, postgres := "redis://"+testserver.Redis(t).Address+"?", testserver.PostgresURL(testserver.Postgres(t).Address)
	mySQL := testserver.MySQLURL(testserver.MySQL(t).Address)
	quorum := harness.Quorum(t, []*testserver.Server{testserver.Redis(t), testserver.Redis(t), testserver.Redis(t)}, "lock_delay=0s").URL
	moves := map[string]func(*testing.T){}
	for name, sides := range map[string][2]string{
		"RedisToQuorum":       {redis, quorum},
		"RedisToPostgres":     {redis + "prefix=a", postgres + "&prefix=a"},
		"PostgresToLeaseMode": {postgres, postgres + "&mode=lease"},
		"MySQLToLeaseMode":    {mySQL, mySQL + "&mode=lease"},
		"FilesToMySQL":        {"file://" + t.TempDir(), mySQL + "&prefix=a"},
	} {
		moves[name] = func(t *testing.T) { tokensRiseThroughEveryStep(t, sides[0], sides[1]) }
	}
	locktest.Together(t, moves)
	_ = locktest.OpenFails(t, postgres+" -> "+postgres+"&mode=row", "nothing to move")
	_ = locktest.OpenFails(t, redis+" -> memcached://"+testserver.Memcached(t).Address, "the new store", "tokens")
	_ = locktest.OpenFails(t, redis+" -> "+postgres+" -> "+mySQL, "more than one arrow")
	_ = locktest.OpenFails(t, "redis://:"+locktest.Secret+"@"+testserver.UnusedAddress(t)+" -> "+postgres, "the old store")
	if g := locktest.Open(t, redis+"prefix=b -> "+mySQL+"&prefix=b").Guarantees(); g.Quiet || g.SurvivesReconnect || !g.Fair {
		t.Errorf("Redis and MySQL together declare %+v", g)
	}
}

// Each step of the fleet overlaps the one before, as in a rolling deploy. Before it ends, a
// step on one store runs far ahead, and locks a name that the next step leaves alone.
func tokensRiseThroughEveryStep(t *testing.T, old, next string) {
	both, latest := old+" -> "+next, map[string]int64{}
	cycle := func(locker *distlock.Locker, name string) {
		t.Helper()
		token := locktest.Cycle(t, locker, name)
		if token <= latest[name] {
			t.Fatalf("token %d of %s came after %d", token, name, latest[name])
		}
		latest[name] = token
	}
	steps := []string{old, both, old, both, next, both, next}
	leaving := locktest.Open(t, old)
	for _, url := range steps[1:] {
		arriving := locktest.Open(t, url)
		for _, pair := range [][2]*distlock.Locker{{leaving, arriving}, {arriving, leaving}} {
			cycle(pair[0], "job")
			lease := locktest.Lock(t, pair[0], "job")
			locktest.Refused(t, pair[1], "job")
			locktest.Must(t, lease.Unlock(t.Context()))
		}
		if url == both {
			locktest.Must(t, leaving.RaiseTokens(t.Context(), latest["job"]+1<<45))
			cycle(leaving, "idle")
			locktest.Must(t, leaving.Close())
			locktest.Must(t, locktest.Open(t, both).Close()) // as distlock level does
		} else {
			cycle(arriving, "idle")
			locktest.Must(t, leaving.Close())
		}
		leaving = arriving
	}
}

func TestMoveOfOwnClients(t *testing.T) {
	ctx, client := t.Context(), testserver.RedisClient(t, testserver.Redis(t))
	newURL := "file://" + t.TempDir()
	err := func() error {
		from, err := redislock.New(ctx, client)
		if err != nil {
			return err
		}
		to, err := distlock.Open(ctx, newURL)
		if err != nil {
			return errors.Join(err, from.Close())
		}
		locker, err := distlock.Move(ctx, from, to) // closing it closes both
		if err != nil {
			return errors.Join(err, from.Close(), to.Close())
		}
		defer func() { _ = locker.Close() }()
		return locker.Do(ctx, "job", func(context.Context) error {
			locktest.Refused(t, from, "job")
			locktest.Refused(t, to, "job")
			return nil
		})
	}()
	locktest.Must(t, err)
}
