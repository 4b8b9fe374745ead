package torture

import (
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/simstore"
)

// simulatedFleet opens Lockers on a new store of that kind. A near client's round trip takes about 1 ms.
func simulatedFleet(store string) locktest.Fleet {
	connector := map[string]func(*simstore.Link) locktest.Connect{
		"rows":   (&simstore.Rows{Subscriptions: time.Hour}).Connector,
		"polled": new(simstore.Rows).Connector,
		"cas":    new(simstore.Records).Connector,
	}[store]
	var clients uint64
	return func(t *testing.T, ttl, delay time.Duration) *distlock.Locker {
		clients++
		link, random := new(simstore.Link), rand.New(rand.NewPCG(*seed, clients))
		link.InjectBy(func(string) simstore.Fault {
			return simstore.Fault{There: delay + upTo(random, time.Millisecond), Back: delay + upTo(random, time.Millisecond)}
		})
		return locktest.New(t, connector(link), distlock.WithTTL(ttl))
	}
}

func TestSimulationOfContention(t *testing.T) {
	// On the store of cas, a distant waiter joins and leaves only while the near ones back off.
	for store, nearTurns := range map[string]int64{"rows": 20, "polled": 20, "cas": 300} {
		for name, test := range map[string]func(*testing.T){
			"DistantHolder": func(t *testing.T) { simulatedFleet(store).DistantHolder(t, 3*time.Second, 5) },
			"DistantWaiter": func(t *testing.T) { simulatedFleet(store).DistantWaiter(t, 5, nearTurns) },
			"Waiters":       func(t *testing.T) { simulatedFleet(store).Waiters(t, 30) },
			"Readers":       func(t *testing.T) { simulatedFleet(store).Sharers(t, 25, 3, 0) },
		} {
			t.Run(store+"/"+name, func(t *testing.T) { synctest.Test(t, test) })
		}
	}
}
