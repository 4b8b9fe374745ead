package bench

import (
	"context"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
)

// scaleTTL is short, so that five of them pass quickly and renewal is a real load.
const scaleTTL = 6 * time.Second

func heapInUse() int {
	runtime.GC()
	runtime.GC() // empties the pools
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// crowd starts count goroutines, and returns the heap that each takes once all have begun.
func crowd(count int, running *sync.WaitGroup, run func()) (bytesEach int) {
	before := heapInUse()
	var begun sync.WaitGroup
	for range count {
		begun.Add(1)
		running.Go(func() { begun.Done(); run() })
	}
	begun.Wait()
	time.Sleep(200 * time.Millisecond)
	return (heapInUse() - before) / count
}

// waiters has count goroutines of one Locker wait for a name that another holds.
func waiters(b *testing.B, url string, count int) string {
	var running sync.WaitGroup
	idle := make(chan struct{}) // the runtime keeps what it made for these, so the goroutines themselves are not counted
	crowd(count, &running, func() { <-idle })
	close(idle)
	running.Wait()

	lease := locktest.Lock(b, locktest.Open(b, url), "job")
	locker, link := locktest.OpenLinked(b, url)
	wait := func() {
		if err := locker.Do(context.Background(), "job", func(context.Context) error { return nil }); err != nil {
			b.Error(err)
		}
	}
	running.Go(wait)
	time.Sleep(time.Second)
	before := link.Requests()
	bytesEach := crowd(count, &running, wait)
	requests, began := link.Requests()-before, time.Now()
	locktest.Must(b, lease.Unlock(context.Background()))
	running.Wait()
	return fmt.Sprintf("%s waiters: %d B and %s each, %d more requests", grouped(float64(count)), bytesEach, short(time.Since(began)/time.Duration(count)), requests)
}

// holders has one Locker hold count names for five TTLs.
func holders(b *testing.B, url string, count int) string {
	var conns locktest.Conns
	goroutines := runtime.NumGoroutine()
	locker := locktest.Open(b, url, distlock.WithTTL(scaleTTL), distlock.WithSetting(conns.Option))
	leases := make([]*distlock.Lease, count)
	inParallel := func(step func(i int) error) time.Duration {
		began := time.Now()
		var running sync.WaitGroup
		for worker := range 64 {
			running.Go(func() {
				for i := worker; i < count && !b.Failed(); i += 64 {
					if err := step(i); err != nil {
						b.Error(err)
					}
				}
			})
		}
		if running.Wait(); b.Failed() {
			b.FailNow()
		}
		return time.Since(began)
	}
	before := heapInUse()
	took := inParallel(func(i int) (err error) {
		leases[i], err = locker.Mutex(fmt.Sprint("order:", i)).Lock(context.Background())
		return err
	})
	time.Sleep(5 * scaleTTL)
	bytesEach := heapInUse() - before
	for range 4 { // a renewal's buffers come and go
		time.Sleep(scaleTTL / 16)
		bytesEach = min(bytesEach, heapInUse()-before)
	}
	open, _ := conns.Count()
	usage := fmt.Sprintf("goroutines %d, connections %d", runtime.NumGoroutine()-goroutines, open)
	took += inParallel(func(i int) error { return leases[i].Unlock(context.Background()) }) // fails if one was lost
	return fmt.Sprintf("%s held: %s B and %s each; %s", grouped(float64(count)), grouped(float64(bytesEach/count)), short(took/time.Duration(count)), usage)
}

func BenchmarkScale(b *testing.B) {
	var text strings.Builder
	lines := 0
	for _, s := range stores {
		b.Run(subName(s), func(b *testing.B) {
			url, held := s.url(s.start(b).Address), 10000
			switch subName(s) {
			case "zookeeper":
				url += "?max_path_bytes=10000000" // safe only because the session ends with no node left
			case "postgres-advisory":
				url, held = url+"&max_locks=20000", 2000
			case "postgres-lease", "mysql-named", "mysql-lease":
				held = 2000
			case "postgres-row", "mysql-row":
				url, held = strings.Replace(url, "max_conns=64", "max_conns=200", 1), 20
			}
			measure := func(name string, run func(*testing.B, string, int) string, count int, onPage bool) {
				b.Run(fmt.Sprint(name, "-", count), func(b *testing.B) {
					line := run(b, url, count)
					fmt.Printf("%s, %s\n", s.name, line)
					if onPage {
						fmt.Fprintf(&text, "%s, %s\n", s.name, line)
					}
					lines++
					b.ReportMetric(0, "ns/op")
				})
			}
			for _, times := range []int{1, 10} {
				measure("waiters", waiters, 10000*times, times == 10 && s.name == stores[0].name) // the core queues them, on any store
			}
			for _, times := range []int{1, 10} {
				measure("held", holders, held*times, times == 10)
			}
		})
	}
	if *update && lines == 4*len(stores) && !b.Failed() {
		writeSection(b, "scale", "```\n"+text.String()+"```\n")
	}
}
