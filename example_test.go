package distlock_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/memlock"
)

func openInMemory() *distlock.Locker {
	locker, err := distlock.Open(context.Background(), "mem://")
	if err != nil {
		log.Fatal(err)
	}
	return locker
}

func Example() {
	ctx := context.Background()
	locker, err := distlock.Open(ctx, "mem://") // or redis://, etcd://, zk://, postgres://
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = locker.Close() }()

	err = locker.Do(ctx, "order:42", func(ctx context.Context) error {
		fmt.Println("placing the order") // ctx ends if the lock is lost
		return ctx.Err()
	})
	fmt.Println(err)
	// Output:
	// placing the order
	// <nil>
}

func ExampleLocker_Mutex() {
	ctx, locker := context.Background(), openInMemory()
	defer func() { _ = locker.Close() }()

	mutex := locker.Mutex("report", distlock.WithWait(5*time.Second))
	lease, err := mutex.Lock(ctx)
	if err != nil {
		log.Print(err)
		return
	}
	_, err = mutex.TryLock(ctx)
	fmt.Println(errors.Is(err, distlock.ErrLocked)) // locks are not re-entrant
	fmt.Println(lease.Unlock(ctx))
	// Output:
	// true
	// <nil>
}

func ExampleLocker_TryDo() {
	ctx, locker := context.Background(), openInMemory()
	defer func() { _ = locker.Close() }()

	_ = locker.TryDo(ctx, "cleanup", func(ctx context.Context) error {
		if err := locker.TryDo(ctx, "cleanup", func(context.Context) error { return nil }); errors.Is(err, distlock.ErrLocked) {
			fmt.Println("someone else is cleaning up")
		}
		return nil
	})
	// Output: someone else is cleaning up
}

func ExampleTokenFrom() {
	ctx, locker := context.Background(), openInMemory()
	defer func() { _ = locker.Close() }()

	var newest int64 // kept beside the data, and compared in the same write
	for range 2 {
		err := locker.Do(ctx, "stock", func(ctx context.Context) error {
			token, _ := distlock.TokenFrom(ctx, "stock")
			if token < newest {
				return errors.New("a later holder has written")
			}
			newest = token
			return nil
		})
		fmt.Println(err)
	}
	// Output:
	// <nil>
	// <nil>
}

func Example_testingTheLossOfALock() {
	ctx, locker := context.Background(), openInMemory()
	defer func() { _ = locker.Close() }()

	err := locker.Do(ctx, "job", func(ctx context.Context) error {
		memlock.Lose(locker, "job")
		return ctx.Err()
	})
	fmt.Println(errors.Is(err, distlock.ErrLost))
	// Output: true
}
