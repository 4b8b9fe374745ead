package bench

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

// BenchmarkSoak shows how large the table of leases grows on Postgres.
func BenchmarkSoak(b *testing.B) {
	text := manyNames(b) + turnsBesideATransaction(b)
	if fmt.Print(text); *update && !b.Failed() {
		writeSection(b, "soak", text)
	}
	b.ReportMetric(0, "ns/op")
}

// tableSize includes the index.
func tableSize(b *testing.B, admin *pgxpool.Pool) (bytes float64) {
	locktest.Must(b, admin.QueryRow(b.Context(), `SELECT pg_total_relation_size('distlock_leases')`).Scan(&bytes))
	return bytes
}

func noWork(context.Context) error { return nil }

// manyNames has one Locker take a million names once each.
func manyNames(b *testing.B) string {
	const names = 1_000_000
	server := testserver.Postgres(b)
	admin := testserver.PostgresPool(b, server)
	locker := locktest.Open(b, testserver.PostgresURL(server.Address)+"&mode=lease")
	var (
		next    atomic.Int64
		running sync.WaitGroup
		rows    int
	)
	began := time.Now()
	for range 64 {
		running.Go(func() {
			for name := next.Add(1); name <= names && !b.Failed(); name = next.Add(1) {
				if err := locker.Do(b.Context(), fmt.Sprint("order:", name), noWork); err != nil {
					b.Error(err)
				}
			}
		})
	}
	running.Wait()
	locktest.Must(b, admin.QueryRow(b.Context(), `SELECT count(*) FROM distlock_leases WHERE key LIKE '%/lock/%'`).Scan(&rows))
	if rows > 0 {
		b.Errorf("%d rows are left", rows)
	}
	return fmt.Sprintf("- One Locker takes %s names once each, in %.0f s. The table and its index grow to %s MB.\n",
		grouped(names), time.Since(began).Seconds(), rounded(tableSize(b, admin)/1e6))
}

// turnsBesideATransaction has eight Lockers take turns while an open transaction stops every vacuum.
func turnsBesideATransaction(b *testing.B) string {
	server := testserver.Postgres(b)
	admin := testserver.PostgresPool(b, server)
	var (
		grants  atomic.Int64
		running sync.WaitGroup
		rates   []string
	)
	ctx, stop := context.WithCancel(b.Context())
	defer running.Wait()
	defer stop()
	for range 8 {
		locker := locktest.Open(b, testserver.PostgresURL(server.Address)+"&mode=lease")
		running.Go(func() {
			for locker.Do(ctx, "job", noWork) == nil {
				grants.Add(1)
			}
			if ctx.Err() == nil {
				b.Error("a Locker has stopped early")
			}
		})
	}
	tx := locktest.Succeeds(admin.Begin(ctx))(b)
	defer func() { _ = tx.Rollback(ctx) }()
	locktest.Succeeds(tx.Exec(ctx, `SELECT pg_current_xact_id()`))(b)
	size, first := tableSize(b, admin), grants.Load()
	for range 3 {
		before := grants.Load()
		time.Sleep(3 * time.Second)
		rates = append(rates, grouped(float64(grants.Load()-before)/3))
	}
	return fmt.Sprintf("- Eight Lockers take turns while another transaction stays open. The table grows by %s KB for each grant,\n"+
		"  and the grants a second in periods of 3 s are %s.\n",
		rounded((tableSize(b, admin)-size)/1e3/float64(grants.Load()-first)), strings.Join(rates, ", then "))
}
