package bench

import (
	"context"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/distlock/distlock/internal/faultnet"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

// A workload is a number of clients, each with its goroutines, that lock and unlock without a pause.
type workload struct {
	id, title           string
	clients, goroutines int
	ownNames            bool
	hold, delay         time.Duration
	warmUp              time.Duration // if a quarter of the span is too short
}

var workloads = []workload{
	{id: "lone", title: "1 goroutine", clients: 1, goroutines: 1},
	{id: "names", title: "64 goroutines, a name each", clients: 1, goroutines: 64, ownNames: true},
	{id: "hot", title: "4 × 16 on one name", clients: 4, goroutines: 16},
	{id: "work", title: "4 × 16, 200 µs of work", clients: 4, goroutines: 16, hold: 200 * time.Microsecond},
	{id: "turns", title: "8 × 1, 1 ms hold", clients: 8, goroutines: 1, hold: time.Millisecond},
	{id: "busy", title: "8 × 1, no hold", clients: 8, goroutines: 1},
	{id: "far-lone", title: "1 goroutine, 1 ms away", clients: 1, goroutines: 1, delay: time.Millisecond},
	{id: "far-turns", title: "8 × 1, 1 ms hold, 1 ms away", clients: 8, goroutines: 1, hold: time.Millisecond, delay: time.Millisecond},
}

// A sample is one contender's round.
type sample struct {
	perSecond, requestsPerCycle float64
	p50, p99                    time.Duration
	// unevenness is how far the share of the worst-off or best-off client is from equal.
	unevenness float64
}

// A scope ends its cleanups with the round instead of the test.
type scope struct {
	testing.TB
	cleanups []func()
}

func (s *scope) Cleanup(cleanup func()) { s.cleanups = append(s.cleanups, cleanup) }

func (s *scope) close() {
	for _, cleanup := range slices.Backward(s.cleanups) {
		cleanup()
	}
	s.cleanups = nil
}

// requests reads the server's own counter. Postgres counts transactions, as each backend exits.
func (s store) requests(t testing.TB, server *testserver.Server) (count int) {
	if strings.HasPrefix(s.name, "MySQL") {
		db := testserver.MySQLDB(t, server)
		defer func() { _ = db.Close() }()
		locktest.Must(t, db.QueryRow("SHOW GLOBAL STATUS LIKE 'Questions'").Scan(new(string), &count))
		return count
	} else if !strings.HasPrefix(s.name, "Postgres") {
		return server.Requests()
	}
	ctx := context.Background()
	conn := locktest.Succeeds(pgx.Connect(ctx, strings.Replace(testserver.PostgresURL(server.Address), "/postgres?", "/template1?", 1)))(t)
	defer func() { _ = conn.Close(ctx) }()
	locktest.Eventually(t, "the clients have left", func() bool {
		return conn.QueryRow(ctx, "SELECT xact_commit + xact_rollback FROM pg_stat_database WHERE datname = 'postgres' AND numbackends = 0").Scan(&count) == nil
	})
	return count
}

func delayed(t testing.TB, address string, delay time.Duration) string {
	network, listener := locktest.Succeeds(faultnet.New())(t), locktest.Succeeds(net.Listen("tcp", "127.0.0.1:0"))(t)
	t.Cleanup(func() { _ = listener.Close(); network.Close() })
	network.Delay(delay)
	go network.Serve(listener, address)
	return listener.Addr().String()
}

// A meter watches the goroutines of one round.
type meter struct {
	workload
	measuring, stopped atomic.Bool
	inside             [64]atomic.Int32
}

type tally struct {
	all   int             // cycles, with those of the warm-up
	waits []time.Duration // of those that were measured
}

func (m *meter) loop(ctx context.Context, t testing.TB, lock int, run cycle, into *tally) {
	var asked time.Time
	work := func() {
		entered := time.Now()
		if m.inside[lock].Add(1) != 1 {
			t.Error("two holders at once")
		}
		if m.hold >= time.Millisecond {
			time.Sleep(m.hold)
		}
		for m.hold > 0 && time.Since(entered) < m.hold { // a sleep cannot be this short
		}
		m.inside[lock].Add(-1)
		if into.all++; m.measuring.Load() {
			into.waits = append(into.waits, entered.Sub(asked))
		}
	}
	for !m.stopped.Load() {
		asked = time.Now()
		if err := run(ctx, work); err != nil && ctx.Err() == nil {
			t.Error(err)
			return
		}
	}
}

// round measures one contender for span, with a context that could be cancelled, and checks exclusion.
func (s store) round(t testing.TB, server *testserver.Server, c contender, w workload, span time.Duration) sample {
	before := s.requests(t, server)
	own, address := &scope{TB: t}, server.Address
	defer own.close()
	if w.delay > 0 {
		address = delayed(own, address, w.delay)
	}
	m, tallies := &meter{workload: w}, make([]tally, w.clients*w.goroutines)
	var (
		loops             []func()
		allHold, finished sync.WaitGroup
	)
	allHold.Add(len(tallies))
	all, abandon := context.WithCancel(context.Background())
	defer abandon()
	for range w.clients {
		connected := c.connect(own, address)
		for range w.goroutines {
			into, lock := &tallies[len(loops)], 0
			if w.ownNames {
				lock = len(loops)
			}
			run := connected(lock)
			ctx, cancel := context.WithCancel(all)
			own.Cleanup(cancel)
			if w.ownNames { // all hold at once, so that every connection is made
				finished.Go(func() { _ = run(ctx, func() { allHold.Done(); allHold.Wait() }) })
			} else {
				locktest.Must(t, run(ctx, func() {}))
			}
			loops = append(loops, func() { m.loop(ctx, t, lock, run, into) })
		}
	}
	finished.Wait()
	for _, loop := range loops {
		finished.Go(loop)
	}
	time.Sleep(max(span/4, w.warmUp))
	began := time.Now()
	m.measuring.Store(true)
	time.Sleep(span)
	m.measuring.Store(false)
	elapsed := time.Since(began)
	m.stopped.Store(true)
	defer time.AfterFunc(5*time.Second, abandon).Stop() // a peer can miss its last wake-up
	finished.Wait()
	own.close()
	return summarise(t, w, tallies, elapsed, s.requests(t, server)-before)
}

func summarise(t testing.TB, w workload, tallies []tally, elapsed time.Duration, requests int) sample {
	var waits []time.Duration
	all, byClient := len(tallies), make([]int, w.clients)
	for i, each := range tallies {
		all, waits = all+each.all, append(waits, each.waits...)
		byClient[i/w.goroutines] += len(each.waits)
	}
	if len(waits) == 0 {
		t.Fatal("no cycle was completed")
	}
	slices.Sort(waits)
	equal := float64(len(waits)) / float64(w.clients)
	return sample{
		perSecond: float64(len(waits)) / elapsed.Seconds(), requestsPerCycle: float64(requests) / float64(all),
		p50: waits[len(waits)/2], p99: waits[len(waits)*99/100],
		unevenness: max(float64(slices.Max(byClient))/equal-1, 1-float64(slices.Min(byClient))/equal),
	}
}
