// Contender takes one lock again and again, with four goroutines, until its input ends. Its
// arguments are a URL, how many kinds of lock to use, and the result that it offers. It prints "KIND TOKEN ENTERED LEFT" for each hold.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"os"
	"strconv"
	"sync"
	"time"

	"github.com/distlock/distlock"
	_ "github.com/distlock/distlock/all"
	"github.com/distlock/distlock/once"
)

func main() {
	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	for range 4 {
		running.Go(func() {
			locker, err := distlock.Open(context.Background(), os.Args[1])
			if err != nil {
				log.Fatal(err)
			}
			defer locker.Close()
			kept, err := once.Do(ctx, locker, "result", time.Hour, func(context.Context) ([]byte, error) { return []byte(os.Args[3]), nil })
			if string(kept) != "earlier" && ctx.Err() == nil {
				log.Fatalf("the stored result is %q: %v", kept, err)
			}
			rw, permits := locker.RWMutex("job"), locker.Semaphore("job", 2)
			locks := []func(context.Context) (*distlock.Lease, error){rw.Lock, rw.RLock, permits.Lock}
			kinds, _ := strconv.Atoi(os.Args[2])
			for ctx.Err() == nil {
				time.Sleep(rand.N(50 * time.Millisecond)) // other work
				kind := rand.N(kinds)
				waiting, cancel := context.WithTimeout(ctx, rand.N(300*time.Millisecond)) // some give up
				lease, err := locks[kind](waiting)
				if cancel(); err != nil {
					continue
				}
				entered := time.Now().UnixMicro()
				time.Sleep(rand.N(10 * time.Millisecond))
				fmt.Println(kind, lease.Token(), entered, time.Now().UnixMicro())
				if err := lease.Unlock(context.Background()); err != nil {
					log.Fatal(err)
				}
			}
		})
	}
	_, _ = io.Copy(io.Discard, os.Stdin)
	stop()
	running.Wait()
}
