// Contender takes one lock again and again, with four goroutines, until its input ends. It
// is built at an earlier release. It prints "KIND TOKEN ENTERED LEFT" for each hold.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"os"
	"sync"
	"time"

	"github.com/distlock/distlock"
	_ "github.com/distlock/distlock/all"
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
			rw, permits := locker.RWMutex("job"), locker.Semaphore("job", 2)
			locks := []func(context.Context) (*distlock.Lease, error){rw.Lock, rw.RLock, permits.Lock}
			for ctx.Err() == nil {
				kind := rand.N(len(locks))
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
