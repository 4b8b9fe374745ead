package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/faultnet"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/partition"
)

const groupSize, groupNames = 20, 1000

// A group records the shares of its members, and how long each name that moved was idle.
type group struct {
	names []string

	mu     sync.Mutex
	shares [groupSize]int
	ended  map[string]time.Time
	idle   []time.Duration
}

func (g *group) join(b *testing.B, locker *distlock.Locker, member int) (leave func()) {
	ctx, cancel := context.WithCancel(b.Context())
	done := make(chan error, 1)
	go func() {
		done <- partition.Run(ctx, locker, "bench", g.names, func(ctx context.Context, name string) error {
			g.mu.Lock()
			g.shares[member]++
			if ended, moved := g.ended[name]; moved {
				g.idle = append(g.idle, time.Since(ended))
			}
			g.mu.Unlock()
			<-ctx.Done()
			g.mu.Lock()
			defer g.mu.Unlock()
			g.shares[member]--
			g.ended[name] = time.Now()
			return nil
		})
	}()
	leave = sync.OnceFunc(func() {
		cancel()
		if err := <-done; !errors.Is(err, context.Canceled) {
			b.Error(err)
		}
	})
	b.Cleanup(leave)
	return leave
}

// settle waits until the members from first on share every name evenly, and describes the handovers since its last call.
func (g *group) settle(b *testing.B, first int, began time.Time) string {
	locktest.Eventually(b, "the shares are even", func() bool {
		g.mu.Lock()
		defer g.mu.Unlock()
		shares, running := g.shares[first:], 0
		for _, share := range shares {
			running += share
		}
		return running == groupNames && slices.Max(shares)-slices.Min(shares) <= 1
	})
	took := time.Since(began)
	time.Sleep(2 * time.Second) // a name that moves needlessly is counted too
	g.mu.Lock()
	defer g.mu.Unlock()
	idle := slices.Sorted(slices.Values(g.idle))
	g.idle = nil
	return fmt.Sprintf("%s s; %s moved, idle for %s", rounded(took.Seconds()), grouped(float64(len(idle))), short(idle[len(idle)/2]))
}

// sharing starts the members 100 ms apart. Then it restarts the oldest, which publishes the plan.
func sharing(b *testing.B, url string) string {
	g := &group{ended: map[string]time.Time{}}
	for i := range groupNames {
		g.names = append(g.names, fmt.Sprint("orders/", i))
	}
	var (
		lockers [groupSize]*distlock.Locker
		links   [groupSize]*faultnet.Network
		leaves  [groupSize]func()
	)
	for i := range lockers {
		lockers[i], links[i] = locktest.OpenLinked(b, url, distlock.WithTTL(ttl))
	}
	for i := range lockers {
		time.Sleep(100 * time.Millisecond)
		leaves[i] = g.join(b, lockers[i], i)
	}
	started := g.settle(b, 0, time.Now())

	requests := func() (total int) {
		for _, link := range links {
			total += link.Requests()
		}
		return total
	}
	const quiet = ttl / 3 // each hold is renewed once
	before := requests()
	time.Sleep(quiet)
	perSecond := float64(requests()-before) / groupSize / quiet.Seconds()

	began := time.Now()
	go leaves[0]()
	left := g.settle(b, 1, began)
	g.join(b, lockers[0], 0)
	return fmt.Sprintf("%s | %s | %s | %s", started, left, g.settle(b, 0, time.Now()), rounded(perSecond))
}

func BenchmarkPartition(b *testing.B) {
	measured := []string{"redis", "etcd", "zookeeper", "postgres-advisory", "postgres-lease"}
	var rows []string
	for _, s := range stores {
		if !slices.Contains(measured, subName(s)) {
			continue
		}
		b.Run(subName(s), func(b *testing.B) {
			row := fmt.Sprintf("| %s | %s |\n", s.name, sharing(b, s.url(s.start(b).Address)))
			fmt.Print(row)
			rows = append(rows, row)
			b.ReportMetric(0, "ns/op")
		})
	}
	if *update && len(rows) == len(measured) && !b.Failed() {
		writeSection(b, "partition", "| Store | Even after the last of 20 joins | After one leave | After one join | "+
			"Requests a second from an idle member |\n|---|---|---|---|---|\n"+strings.Join(rows, ""))
	}
}
