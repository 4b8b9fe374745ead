package all_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/partition"
)

func TestPartitionsOnFiles(t *testing.T) {
	locktest.Slow(t)
	t.Parallel()
	sharesPartitions(t, "file://"+t.TempDir())
}

// The second member has another list, so every kind of label passes through the store.
func sharesPartitions(t *testing.T, url string) {
	var (
		names   []string
		shares  [2]atomic.Int32
		workers sync.Map
	)
	for i := range 6 {
		names = append(names, fmt.Sprint("partition-", i))
	}
	join := func(i int, names []string) (leave func()) {
		locker, done := locktest.Open(t, url), make(chan error, 1)
		ctx, cancel := context.WithCancel(t.Context())
		go func() {
			done <- partition.Run(ctx, locker, "group", names, func(ctx context.Context, name string) error {
				if _, taken := workers.LoadOrStore(name, i); taken {
					return errors.New("another member is working on it")
				}
				defer workers.Delete(name)
				shares[i].Add(1)
				defer shares[i].Add(-1)
				<-ctx.Done()
				return nil
			})
		}()
		leave = sync.OnceFunc(func() {
			cancel()
			if err := <-done; !errors.Is(err, context.Canceled) {
				t.Error(err)
			}
		})
		t.Cleanup(leave)
		return leave
	}
	await := func(first, second int32) {
		t.Helper()
		locktest.Eventually(t, fmt.Sprint("the shares are ", first, second), func() bool {
			return shares[0].Load() == first && shares[1].Load() == second
		})
	}
	leave := join(0, names[:5])
	await(5, 0)
	join(1, names)
	await(3, 3)
	leave()
	await(0, 6)
}
