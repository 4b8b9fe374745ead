// Permits takes as many permits of the semaphore "pool" as it can, prints how many, and keeps
// them until its input ends. Its arguments are a URL and the semaphore's number.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"strconv"

	"github.com/distlock/distlock"
	_ "github.com/distlock/distlock/redislock"
)

func main() {
	locker, err := distlock.Open(context.Background(), os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	number, _ := strconv.Atoi(os.Args[2])
	taken := 0
	for ; taken < 100; taken++ {
		if _, err := locker.Semaphore("pool", number).TryLock(context.Background()); err != nil {
			break
		}
	}
	fmt.Println(taken)
	_, _ = io.Copy(io.Discard, os.Stdin)
}
