package partition_test

import (
	"context"
	"fmt"
	"log"

	"github.com/distlock/distlock"
	_ "github.com/distlock/distlock/memlock"
	"github.com/distlock/distlock/partition"
)

func ExampleRun() {
	ctx, shutDown := context.WithCancel(context.Background())
	locker, err := distlock.Open(ctx, "mem://")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = locker.Close() }()
	consume := func(ctx context.Context, name string, token int64) error {
		if name == "orders/2" {
			fmt.Println("consuming", name, "with a token:", token > 0)
			shutDown()
		}
		<-ctx.Done()
		return ctx.Err()
	}

	names := []string{"orders/0", "orders/1", "orders/2", "orders/3"}
	err = partition.Run(ctx, locker, "consumers", names, func(ctx context.Context, name string) error {
		token, _ := distlock.TokenFrom(ctx, name)
		return consume(ctx, name, token) // until ctx ends
	})
	fmt.Println(err)
	// Output:
	// consuming orders/2 with a token: true
	// partition: group "consumers": context canceled
}
