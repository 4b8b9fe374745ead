package main

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/fence/redisfence"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testchild"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

// The sale goes on during ten rolling deploys. More users are let in at each, so that the stock lasts until the end.
func TestLongSaleMovesThroughEveryStoreAndBack(t *testing.T) {
	if part := testchild.Part(); part != nil {
		sellUntilStopped(t, shop{URL: part[0], Dir: part[1]}, part[2], part[3])
		return
	}
	fence := testserver.Redis(t)
	onRedis, onEtcd := "redis://"+testserver.Redis(t).Address, "etcd://"+testserver.Etcd(t).Address
	onZooKeeper, onPostgres := "zk://"+testserver.ZooKeeper(t).Address, testserver.PostgresURL(testserver.Postgres(t).Address)
	steps := []string{onRedis, onRedis + " -> " + onEtcd, onRedis /* the rollback */, onRedis + " -> " + onEtcd, onEtcd,
		onEtcd + " -> " + onZooKeeper, onZooKeeper, onZooKeeper + " -> " + onPostgres, onPostgres, onPostgres + " -> " + onRedis, onRedis}

	ctx, board, sale := t.Context(), testserver.RedisClient(t, fence), shop{Dir: t.TempDir()}
	var fleet [3]*testchild.Child
	start := func(i int, url string) {
		locktest.Must(t, board.Del(ctx, fmt.Sprint("stop-", i)).Err())
		fleet[i] = testchild.Start(t, url, sale.Dir, fence.Address, strconv.Itoa(i))
		fleet[i].Says("selling")
	}
	stop := func(i int) {
		locktest.Must(t, board.Set(ctx, fmt.Sprint("stop-", i), 1, 0).Err())
		fleet[i].Says("PASS")
	}
	killed := 0
	for step, url := range steps {
		admitted := min(9*(step+1), stock-1)
		locktest.Must(t, board.Set(ctx, "admitted", min(admitted, max(9*step, 1)), 0).Err())
		for i := range fleet {
			if step > 0 {
				stop(i)
			}
			start(i, url)
		}
		locktest.Must(t, locktest.Open(t, url).Close()) // on a move, this levels the stores as distlock level does
		if step == len(steps)-1 {
			admitted = users
		}
		locktest.Must(t, board.Set(ctx, "admitted", admitted, 0).Err())
		locktest.Eventually(t, fmt.Sprint("the sales of step ", step), func() bool {
			if hung, err := board.GetDel(ctx, hanging).Int(); err == nil {
				fleet[hung].Kill()
				killed++
				start(hung, url)
			}
			return len(locktest.Succeeds(sale.ledger().buyers())(t)) >= min(admitted, stock)
		})
	}
	for i := range fleet {
		stop(i)
	}
	if err := audit(io.Discard, locktest.Succeeds(sale.ledger().buyers())(t)); err != nil || killed != 1 {
		t.Errorf("%v, after %d kills: %s", err, killed, locktest.Succeeds(os.ReadFile(filepath.Join(sale.Dir, "ledger")))(t))
	}
}

// sellUntilStopped is one process. It passes a fence in Redis before each sale, and fails on any error.
func sellUntilStopped(t *testing.T, s shop, fence, id string) {
	ctx, board := t.Context(), redis.NewClient(&redis.Options{Addr: fence})
	locker := locktest.Succeeds(s.open(ctx))(t)
	attempt := func() error {
		admitted, err := board.Get(ctx, "admitted").Int()
		if err != nil {
			return err
		}
		return locker.Do(ctx, "flashsale:stock", func(ctx context.Context) error {
			token, _ := distlock.TokenFrom(ctx, "flashsale:stock")
			if err := redisfence.Do(ctx, board, "attempts", token, "INCR").Err(); err != nil {
				return err
			}
			return s.sell(ctx, fmt.Sprint("user-", rand.IntN(admitted)), func(result string) {
				if result == hanging {
					board.Set(ctx, hanging, id, 0)
				}
			})
		})
	}
	locktest.Must(t, attempt())
	fmt.Println("selling")
	var selling sync.WaitGroup
	for range 2 {
		selling.Go(func() {
			for pace := time.Tick(10 * time.Millisecond); board.Exists(ctx, "stop-"+id).Val() == 0; <-pace {
				if err := attempt(); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	selling.Wait()
	locktest.Must(t, locker.Close())
}
