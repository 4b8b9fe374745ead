package bench

import (
	"context"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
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

// BenchmarkSoak locks a million names once each in lease mode, and reports the table's size after each tenth.
// Postgres frees deleted rows when autovacuum runs, which is once a minute, so the size counts those of up to a minute.
func BenchmarkSoak(b *testing.B) {
	const names, parts = 1_000_000, 10
	server := testserver.Postgres(b)
	admin, locker := testserver.PostgresPool(b, server), locktest.Open(b, testserver.PostgresURL(server.Address)+"&mode=lease")
	var (
		next  atomic.Int64
		sizes []string
	)
	began := time.Now()
	for part := range int64(parts) {
		var running sync.WaitGroup
		for range 64 {
			running.Go(func() {
				for last := int64(0); last < (part+1)*names/parts && !b.Failed(); {
					last = next.Add(1)
					if err := locker.Do(b.Context(), fmt.Sprint("order:", last), func(context.Context) error { return nil }); err != nil {
						b.Error(err)
					}
				}
			})
		}
		running.Wait()
		var rows, size int
		locktest.Must(b, admin.QueryRow(b.Context(), `SELECT count(*), pg_total_relation_size('distlock_leases') FROM distlock_leases WHERE value <> ''`).Scan(&rows, &size))
		if sizes = append(sizes, rounded(float64(size)/1e6)); rows > 0 {
			b.Errorf("%d rows are left", rows)
		}
	}
	line := fmt.Sprintf("%s names in %.0f s left no row. MB in the table and its index after each tenth: %s\n", grouped(names), time.Since(began).Seconds(), strings.Join(sizes, ", "))
	if fmt.Print(line); *update && !b.Failed() {
		writeSection(b, "soak", "```\n"+line+"```\n")
	}
	b.ReportMetric(0, "ns/op")
}
