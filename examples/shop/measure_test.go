package main

import (
	"fmt"
	"math"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

const requests = 1000 // to each shop

// BenchmarkStrategies rewrites the table of docs/choosing.md.
func BenchmarkStrategies(b *testing.B) {
	const page, marker, budget = "../../docs/choosing.md", "<!-- strategies -->\n", 45 * time.Second
	began := time.Now()
	url := testserver.PostgresURL(testserver.Postgres(b).Address) + "&pool_max_conns=4"
	start := func(strategy string, more ...string) pair {
		return startPair(b, append([]string{"-db", url, "-strategy", strategy}, more...)...)
	}
	rows := []struct {
		title          string
		shops          pair
		ample, limited []sale
	}{
		{title: "`lock`, in Postgres", shops: start("lock")},
		{title: "`lock`, in Redis", shops: start("lock", "-lock-url", "redis://"+testserver.Redis(b).Address)},
		{title: "`pessimistic`", shops: start("pessimistic")},
		{title: "`optimistic`", shops: start("optimistic")},
		{title: "`none`", shops: start("none")},
	}
	// The rows take turns, so that a slow spell of the machine falls on them all.
	rounds := 0
	for last := time.Duration(0); rounds < 5 && time.Since(began)+last < budget; rounds++ {
		roundBegan := time.Now()
		for i := range rows {
			row := &rows[i]
			row.ample = append(row.ample, row.shops.rush(b, fmt.Sprint("ample-", i, "-", rounds), requests, 2*requests, math.MaxInt32))
			row.limited = append(row.limited, row.shops.rush(b, fmt.Sprint("limited-", i, "-", rounds), requests, 100, 200))
		}
		last = time.Since(roundBegan)
	}

	table := "\n| Strategy | Ample: requests/s | p99, ms | Limited: requests/s | p99, ms | Oversold | Double orders |\n|---|---|---|---|---|---|---|\n"
	for _, row := range rows {
		oversold, doubled := 0, 0
		for _, s := range row.limited {
			oversold, doubled = oversold+max(s.Orders-s.Stock, 0), doubled+s.Orders-s.Buyers
		}
		table += fmt.Sprintf("| %s | %s | %s | %d | %d |\n", row.title, speedCells(row.ample), speedCells(row.limited), oversold, doubled)
	}
	table += fmt.Sprintf("\nRounds: %d. Speeds are medians, with the range in brackets. The last two columns are totals of the limited sales.\n\n", rounds)
	fmt.Print(table)
	parts := strings.Split(string(locktest.Succeeds(os.ReadFile(page))(b)), marker)
	if len(parts) != 3 || b.Failed() {
		b.Fatalf("%s is unchanged: the run must pass, and the page must have %q twice", page, marker)
	}
	locktest.Must(b, os.WriteFile(page, []byte(parts[0]+marker+table+marker+parts[2]), 0o644))
}

func speedCells(sales []sale) string {
	var rates, waits []float64
	for _, s := range sales {
		rates, waits = append(rates, math.Round(2*requests/s.seconds/10)*10), append(waits, s.p99Millis)
	}
	return fmt.Sprintf("%.0f (%.0f–%.0f) | %.0f", median(rates), slices.Min(rates), slices.Max(rates), median(waits))
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}
