package bench

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/distlock/distlock/internal/testkit/testserver"
)

// leaseStores have room for three connections from each of a hundred Lockers.
var leaseStores = []store{
	{
		name:  "Postgres lease",
		start: func(t testing.TB) *testserver.Server { return testserver.Postgres(t, "max_connections=400") },
		url:   func(address string) string { return testserver.PostgresURL(address) + "&mode=lease" },
	},
	{
		name:  "MySQL lease",
		start: func(t testing.TB) *testserver.Server { return testserver.MySQL(t) },
		url:   func(address string) string { return testserver.MySQLURL(address) + "&mode=lease" },
	},
}

// BenchmarkTurns shows how the rate of one name in lease mode falls with the length of its queue.
func BenchmarkTurns(b *testing.B) {
	rows := []string{"| Store | Hold | 8 Lockers | 100 Lockers | 100 as a share of 8 |", "|---|---|---|---|---|"}
	for _, s := range leaseStores {
		b.Run(strings.Fields(s.name)[0], func(b *testing.B) {
			server := s.start(b)
			for _, hold := range []time.Duration{0, time.Millisecond} {
				var few, many series
				for range *rounds {
					measure := func(clients int) sample {
						// Each Locker makes another connection once it is busy.
						w := workload{clients: clients, goroutines: 1, hold: hold, warmUp: time.Duration(clients) * 40 * time.Millisecond}
						return s.round(b, server, s.ours(), w, 2**span)
					}
					few.samples, many.samples = append(few.samples, measure(8)), append(many.samples, measure(100))
				}
				rows = append(rows, fmt.Sprintf("| %s | %d ms | %s | %s | %s |", s.name, hold.Milliseconds(),
					grouped(few.perSecond()), grouped(many.perSecond()), rounded(many.perSecond()/few.perSecond())))
				fmt.Println(rows[len(rows)-1])
			}
		})
	}
	if *update && len(rows) == 2+2*len(leaseStores) && !b.Failed() {
		writeSection(b, "turns", strings.Join(rows, "\n")+"\n")
	}
}
