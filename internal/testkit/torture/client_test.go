package torture

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/distlock/distlock"
	_ "github.com/distlock/distlock/all"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/faultnet"
)

const clientVariable = "DISTLOCK_TORTURE_CLIENT"

// now reads the clock that all processes of the machine share.
func now() time.Duration {
	var clock unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &clock) // this clock always exists
	return time.Duration(clock.Nano())
}

type clientSettings struct {
	URL  string
	TTL  time.Duration
	Seed uint64
	// Direct takes the client around the relays between servers.
	Direct map[string]string
}

// An order is a line to a client.
type order struct {
	Verb string
	// Address limits a fault to one server.
	Address string
}

// A client is a process that runs a workload, and obeys orders.
type client struct {
	clientSettings
	workload

	mu      sync.Mutex
	reports *json.Encoder
	links   map[string]*faultnet.Network // by server
	order   order                        // the fault in force
}

func runClient(encoded string) error {
	c := &client{reports: json.NewEncoder(os.Stdout), links: map[string]*faultnet.Network{}}
	if err := json.Unmarshal([]byte(encoded), &c.clientSettings); err != nil {
		return err
	}
	open := func() (*distlock.Locker, error) {
		return distlock.Open(context.Background(), c.URL, distlock.WithTTL(c.TTL), distlock.WithSetting(func(config *driver.Config) { config.Dial = c.dial }))
	}
	locker, err := open()
	for ; errors.Is(err, distlock.ErrUnavailable); locker, err = open() {
		time.Sleep(100 * time.Millisecond) // it was started during a server's fault
	}
	if err != nil {
		return err
	}
	c.workload = workload{ttl: c.TTL, step: 5 * time.Millisecond, now: now, say: c.report}
	stop := c.start(locker, c.Seed)
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		var next order
		if err := json.Unmarshal(lines.Bytes(), &next); err != nil {
			return err
		}
		if next.Verb != "rest" {
			c.obey(next)
			continue
		}
		// A lock of its own keeps the session alive, so that an orphan on it would stay.
		stop()
		if _, err := locker.Mutex(fmt.Sprint("anchor-", os.Getpid())).Lock(context.Background()); err != nil {
			return err
		}
	}
	stop()
	return locker.Close()
}

func (c *client) report(r report) {
	c.mu.Lock()
	defer c.mu.Unlock()
	_ = c.reports.Encode(r) // if the parent is gone, SIGPIPE ends the process
}

func (c *client) dial(ctx context.Context, network, address string) (conn net.Conn, err error) {
	address = cmp.Or(c.Direct[address], address)
	c.mu.Lock()
	link := c.links[address]
	if link == nil {
		if link, err = faultnet.New(); err == nil {
			c.links[address] = link
			c.apply(address)
		}
	}
	c.mu.Unlock()
	if err != nil {
		return nil, err
	}
	return link.Dial(ctx, network, address)
}

func (c *client) obey(next order) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.order = next
	c.impaired.Store(next.Verb != "heal")
	for address := range c.links {
		c.apply(address)
	}
}

func (c *client) apply(address string) {
	if c.order.Address != "" && c.order.Address != address {
		return
	}
	switch link := c.links[address]; c.order.Verb {
	case "heal":
		link.Heal()
	case "blackhole":
		link.Blackhole()
	case "cut":
		link.Cut()
	case "drop replies":
		link.DropReplies()
	case "lose a reply":
		link.LoseReply(0)
	case "delay":
		link.Delay(c.TTL / 20)
	}
}
