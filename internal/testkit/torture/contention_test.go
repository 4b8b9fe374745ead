package torture

import (
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/simstore"
)

// simulateFleet runs a test of distant clients and crowds on fake time. A near client's round trip takes about 1 ms.
func simulateFleet(t *testing.T, name string, start func() func(*simstore.Link) driver.Connector, test func(locktest.Fleet, *testing.T)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			connector, clients := start(), uint64(0)
			test(func(t *testing.T, ttl, delay time.Duration) *distlock.Locker {
				clients++
				link, random := new(simstore.Link), rand.New(rand.NewPCG(*seed, clients))
				link.InjectBy(func(string) simstore.Fault {
					return simstore.Fault{There: delay + upTo(random, time.Millisecond), Back: delay + upTo(random, time.Millisecond)}
				})
				return locktest.New(t, connector(link), distlock.WithTTL(ttl))
			}, t)
		})
	})
}

func TestSimulationOfContention(t *testing.T) {
	for name, start := range map[string]func() func(*simstore.Link) driver.Connector{
		"rows": func() func(*simstore.Link) driver.Connector {
			return (&simstore.Rows{Subscriptions: time.Hour}).Connector
		},
		"polled": func() func(*simstore.Link) driver.Connector { return new(simstore.Rows).Connector },
		"cas":    func() func(*simstore.Link) driver.Connector { return new(simstore.Records).Connector },
	} {
		nearTurns := int64(20)
		if name == "cas" { // the distant waiter joins and leaves only while the near ones back off
			nearTurns = 200
		}
		simulateFleet(t, name+"/DistantHolder", start, func(f locktest.Fleet, t *testing.T) { f.DistantHolder(t, 3*time.Second, 5) })
		simulateFleet(t, name+"/DistantWaiter", start, func(f locktest.Fleet, t *testing.T) { f.DistantWaiter(t, 3, nearTurns) })
		simulateFleet(t, name+"/Waiters", start, func(f locktest.Fleet, t *testing.T) { f.Waiters(t, 30) })
		simulateFleet(t, name+"/Readers", start, func(f locktest.Fleet, t *testing.T) { f.Sharers(t, 25, 3, 0) })
	}
}
