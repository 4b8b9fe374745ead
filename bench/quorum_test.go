package bench

import (
	"fmt"
	"testing"
	"time"

	"github.com/distlock/distlock/internal/testkit/testserver"
)

// BenchmarkQuorum shows how much of its rate a quorum keeps with one sick server of three, while two Lockers take turns.
func BenchmarkQuorum(b *testing.B) {
	servers := []*testserver.Server{testserver.Redis(b), testserver.Redis(b), testserver.Redis(b)}
	third := servers[2]
	measure := func(hold time.Duration, address string, freeze bool) sample {
		quorum := store{name: "Redis quorum", url: func(string) string {
			return "redis+quorum://" + testserver.Hosts(servers[:2]) + "," + address
		}}
		// The server freezes once both Lockers have connected.
		opened := 0
		ours := contender{ourName, func(t testing.TB, address string) client {
			connected := quorum.ours().connect(t, address)
			opened++
			if freeze && opened == 2 {
				third.Freeze()
				t.Cleanup(third.Thaw)
			}
			return connected
		}}
		return quorum.round(b, servers[0], ours, workload{clients: 2, goroutines: 1, hold: hold}, *span)
	}
	far := delayed(b, third.Address, 20*time.Millisecond)
	fmt.Println("| Hold | Healthy | One is 20 ms away | One is frozen |\n|---|---|---|---|")
	for _, hold := range []time.Duration{0, time.Millisecond} {
		var healthy, slow, frozen series
		for range *rounds {
			healthy.samples = append(healthy.samples, measure(hold, third.Address, false))
			slow.samples = append(slow.samples, measure(hold, far, false))
			frozen.samples = append(frozen.samples, measure(hold, third.Address, true))
		}
		fmt.Printf("| %d ms | %s | %s | %s |\n", hold.Milliseconds(),
			grouped(healthy.perSecond()), grouped(slow.perSecond()), grouped(frozen.perSecond()))
	}
}
