package once_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/distlock/distlock"
	_ "github.com/distlock/distlock/memlock"
	"github.com/distlock/distlock/once"
)

func ExampleDo() {
	ctx := context.Background()
	locker, err := distlock.Open(ctx, "mem://")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = locker.Close() }()

	for range 2 {
		receipt, err := once.Do(ctx, locker, "invoice:42", 24*time.Hour, func(context.Context) ([]byte, error) {
			fmt.Println("sending the invoice")
			return []byte("receipt 7"), nil
		})
		fmt.Println(string(receipt), err)
	}
	// Output:
	// sending the invoice
	// receipt 7 <nil>
	// receipt 7 <nil>
}
