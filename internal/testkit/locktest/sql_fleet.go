package locktest

import (
	"context"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/once"
)

// Conns counts the connections of the Lockers that have its option.
type Conns struct {
	mu         sync.Mutex
	open, peak int
}

// Option makes a Locker dial through c.
func (c *Conns) Option(config *driver.Config) {
	config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		if err != nil {
			return nil, err
		}
		c.add(1)
		return countedConn{conn, sync.OnceFunc(func() { c.add(-1) })}, nil
	}
}

func (c *Conns) add(change int) (open, peak int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.open += change
	c.peak = max(c.peak, c.open)
	return c.open, c.peak
}

// Count returns how many connections are open, and the most that have been open at once.
func (c *Conns) Count() (open, peak int) { return c.add(0) }

type countedConn struct {
	net.Conn
	closed func()
}

func (c countedConn) Close() error { c.closed(); return c.Conn.Close() }

// lead has every replica call Lead on every name. It returns once all the names are led, and the leaders go on until the test ends.
func lead(t *testing.T, url string, replicas, names int, options ...distlock.Option) {
	t.Helper()
	var led atomic.Int32
	for range replicas {
		locker := Open(t, url, options...)
		for name := range names {
			go func() {
				err := locker.Lead(t.Context(), fmt.Sprint("led-", name), func(ctx context.Context) error {
					defer led.Add(-1)
					led.Add(1)
					<-ctx.Done()
					return nil
				})
				if t.Context().Err() == nil {
					t.Errorf("Lead: %v", err)
				}
			}()
		}
	}
	Eventually(t, "every name has one leader", func() bool { return int(led.Load()) == names })
}

// FleetIsServed checks the cases in which waiters could use up a SQL server. The server of url allows 100 connections.
func FleetIsServed(t *testing.T, url string) {
	t.Run("OnceOnTenKeysByTwentyReplicas", func(t *testing.T) {
		var (
			lockers []*distlock.Locker
			calls   sync.WaitGroup
			runs    atomic.Int32
		)
		for range 20 {
			lockers = append(lockers, Open(t, url))
		}
		for i := range 10 * len(lockers) {
			calls.Go(func() {
				_, err := once.Do(Within(t, 2*Timeout), lockers[i/10], fmt.Sprint(i%10), time.Hour, func(context.Context) ([]byte, error) {
					runs.Add(1)
					time.Sleep(time.Second) // work, during which the others queue
					return nil, nil
				})
				if err != nil {
					t.Error(err)
				}
			})
		}
		if calls.Wait(); runs.Load() != 10 {
			t.Errorf("the functions of 10 keys ran %d times", runs.Load())
		}
	})
	t.Run("TwentyReplicasLeadFiveNames", func(t *testing.T) {
		var conns Conns
		lead(t, url, 20, 5, distlock.WithSetting(conns.Option))
		// Each has three at most for its records, and a leader one more for its companion locks.
		if _, peak := conns.Count(); peak > 20*3+5 {
			t.Errorf("%d connections were open at once", peak)
		}
	})
	t.Run("TwoReplicasLeadMoreNamesThanOneHasConnections", func(t *testing.T) { lead(t, url+"&mode=row&max_conns=5&prefix=few", 2, 8) })
}
