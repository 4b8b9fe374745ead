package distlock_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/distlock/distlock"
)

func ExampleLocker_RWMutex() {
	ctx, locker := context.Background(), openInMemory()
	defer func() { _ = locker.Close() }()

	catalog := locker.RWMutex("catalog")
	lease, err := catalog.RLock(ctx)
	if err != nil {
		log.Print(err)
		return
	}
	defer func() { _ = lease.Unlock(ctx) }()

	second, readErr := catalog.TryRLock(ctx)
	if readErr == nil {
		defer func() { _ = second.Unlock(ctx) }()
	}
	_, writeErr := catalog.TryLock(ctx)
	fmt.Println(readErr, errors.Is(writeErr, distlock.ErrLocked))
	// Output: <nil> true
}

func ExampleLocker_Semaphore() {
	ctx, locker := context.Background(), openInMemory()
	defer func() { _ = locker.Close() }()

	exports := locker.Semaphore("exports", 2)
	for range 3 {
		lease, err := exports.TryLock(ctx)
		if err == nil {
			defer func() { _ = lease.Unlock(ctx) }()
		}
		fmt.Println(errors.Is(err, distlock.ErrLocked)) // true for the third
	}
	// Output:
	// false
	// false
	// true
}

func ExampleLocker_MultiMutex() {
	ctx, locker := context.Background(), openInMemory()
	defer func() { _ = locker.Close() }()

	lease, err := locker.MultiMutex([]string{"account:7", "account:3"}).Lock(ctx)
	if err != nil {
		log.Print(err)
		return
	}
	defer func() { _ = lease.Unlock(ctx) }()
	token, _ := distlock.TokenFrom(lease.Context(), "account:7")

	fmt.Println(token > 0, lease.Token())
	// Output: true 0
}

func ExampleLocker_Lead() {
	ctx, shutDown := context.WithCancel(context.Background())
	defer shutDown()
	locker := openInMemory()
	defer func() { _ = locker.Close() }()
	consume := func(ctx context.Context) error {
		fmt.Println("leading")
		shutDown()
		<-ctx.Done()
		return ctx.Err()
	}

	err := locker.Lead(ctx, "outbox", func(ctx context.Context) error {
		return consume(ctx) // until ctx ends: at a loss, or at shutdown
	})

	fmt.Println(errors.Is(err, context.Canceled))
	// Output:
	// leading
	// true
}

func ExampleLocker_Break() {
	ctx, locker := context.Background(), openInMemory()
	defer func() { _ = locker.Close() }()
	stuck, err := locker.Mutex("nightly-report").Lock(ctx)
	if err != nil {
		log.Print(err)
		return
	}
	defer func() { _ = stuck.Unlock(ctx) }()

	for line, err := range locker.List(ctx, "nightly-") {
		if err != nil {
			log.Print(err)
			break
		}
		for _, holder := range line.Holders {
			log.Printf("%q is held by pid %d on %q since %v", line.Name, holder.PID, holder.Host, holder.Since)
			if holder.OtherLocks == 0 {
				fmt.Println(locker.Break(ctx, holder))
			}
		}
	}

	fmt.Println(context.Cause(stuck.Context()))
	// Output:
	// <nil>
	// lock lost
}

func ExampleLocker_Watch() {
	ctx := context.Background()
	locker, err := distlock.Open(ctx, "mem://")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = locker.Close() }()
	lead := func(ctx context.Context) error { <-ctx.Done(); return nil }

	go func() { _ = locker.Lead(ctx, "leader", lead, distlock.WithLabel("10.0.0.7:8080")) }()
	for line, err := range locker.Watch(ctx, "leader") {
		if err == nil && len(line.Holders) > 0 {
			fmt.Println("the leader is", line.Holders[0].Owner)
			break
		}
	}
	// Output: the leader is 10.0.0.7:8080
}
