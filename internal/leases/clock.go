package leases

import (
	"sync"
	"time"
)

// A clock estimates the store's time, so that a deadline can be chosen before a request
// is sent. A wrong estimate is safe, because a hold's validity is counted from the reply.
type clock struct {
	tick time.Duration

	mu       sync.Mutex // guards the fields below
	reading  time.Time  // the store's clock
	received time.Time
}

func (c *clock) estimate() time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.reading.Add(time.Since(c.received))
}

// observe takes the time from a reply. A slow reply is out of date, so a
// reading that is behind the estimate counts only if it proves the estimate wrong.
func (c *clock) observe(sent, reading time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	behind := c.reading.Add(now.Sub(c.received)).Before(reading)
	ahead := c.reading.Add(sent.Sub(c.received)).After(reading.Add(c.tick))
	if c.received.IsZero() || behind || ahead {
		c.reading, c.received = reading, now
	}
}
