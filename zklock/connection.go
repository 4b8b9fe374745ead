package zklock

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"sync"
	"time"

	"github.com/go-zookeeper/zk"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/dialer"
	"github.com/distlock/distlock/internal/lockurl"
	"github.com/distlock/distlock/internal/result"
	"github.com/distlock/distlock/internal/tasks"
	"github.com/distlock/distlock/internal/turn"
)

// farewellPatience leaves Close time for the rest of its work in an outage.
const farewellPatience = 200 * time.Millisecond

// A connection adds to the client what a lock needs and the client lacks:
// contexts, and knowing which session answered.
type connection struct {
	*hosts
	client  *zk.Conn
	watches watches
	tasks   tasks.Group

	mu      sync.Mutex
	session *session
	online  chan struct{} // closed while a server has the session
}

// A session stands for one of ZooKeeper's. The client replaces an expired one in silence.
type session struct {
	confirmed time.Time // when its newest answered write was sent; guarded by connection.mu
}

func dial(ctx context.Context, ensemble Config, config driver.Config) (*connection, error) {
	servers := lockurl.Addresses(ensemble.Servers, "2181")
	if err := dialer.Reach(ctx, dialer.WithTLS(config.Dial, ensemble.TLS), servers); err != nil {
		return nil, err
	}
	c := &connection{hosts: newHosts(config, ensemble.TLS), session: &session{}, online: make(chan struct{})}
	client, events, err := zk.Connect(servers, config.TTL,
		zk.WithHostProvider(c.hosts), zk.WithDialer(c.dial), zk.WithEventCallback(c.hear),
		zk.WithLogger(log.New(io.Discard, "", 0)), zk.WithLogInfo(false))
	if err != nil {
		return nil, err
	}
	c.client = client
	c.tasks.Go(func() {
		for range events { // it closes when the client's goroutines have ended
		}
	})
	return c, nil
}

// hear runs on the client's goroutine, before any later reply is passed on.
func (c *connection) hear(event zk.Event) {
	if event.Type != zk.EventSession {
		c.watches.fire(event.Path)
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	select {
	case <-c.online:
		c.online = make(chan struct{})
	default:
	}
	switch event.State {
	case zk.StateHasSession:
		close(c.online)
	case zk.StateExpired:
		c.session = &session{}
	}
}

func (c *connection) state() (*session, <-chan struct{}) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.session, c.online
}

// awaitSession keeps requests from piling up in the client during an outage.
func (c *connection) awaitSession(ctx context.Context) (*session, error) {
	_, online := c.state()
	select {
	case <-online:
		current, _ := c.state()
		return current, nil
	case <-c.life.Done():
		return nil, tasks.ErrClosed
	case <-ctx.Done():
		return nil, errors.Join(ctx.Err(), c.lastFailure())
	}
}

// do runs calls in a goroutine, which goes on if ctx ends first.
func (c *connection) do(ctx context.Context, calls func(*session) error) error {
	current, err := c.awaitSession(ctx)
	if err == nil {
		_, err = tasks.Await(ctx, &c.tasks, func() (struct{}, error) { return struct{}{}, calls(current) })
	}
	return classify(err)
}

// write runs a call that goes through the leader and a quorum, and so proves
// that the session lives. It fails if another session may have answered.
func (c *connection) write(within *session, call func() error) error {
	sent := time.Now()
	err := call()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.session != within {
		return zk.ErrSessionExpired
	}
	if (err == nil || wasRefused(err)) && !errors.Is(err, zk.ErrInvalidPath) && sent.After(within.confirmed) {
		within.confirmed = sent
	}
	return err
}

// barrier is a write that changes nothing. After it, reads show all that
// happened before it, and no request of an earlier connection can still land.
// Sync would not do: a deposed leader answers it.
func (c *connection) barrier(within *session) error {
	err := c.write(within, func() error {
		_, err := c.client.Multi(&zk.CheckVersionRequest{Path: "/", Version: -1})
		return err
	})
	if wasRefused(err) {
		return nil
	}
	return err
}

// expires says how long the session surely lasts, or is zero if it has ended.
func (c *connection) expires(within *session) time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.session != within {
		return time.Time{}
	}
	return within.confirmed.Add(c.reliableTimeout())
}

// reliableTimeout leaves out one interval of the client's pings. A follower
// reports its sessions' activity to the leader later, and may fail before it has.
func (c *connection) reliableTimeout() time.Duration { return c.grantedTimeout() * 2 / 3 }

func (c *connection) Close(ctx context.Context) error {
	c.endLife()
	bounded, cancel := context.WithTimeout(ctx, farewellPatience)
	defer cancel()
	_, _ = tasks.Await(bounded, &c.tasks, func() (struct{}, error) { c.client.Close(); return struct{}{}, nil })
	c.sockets.Close()
	c.tasks.Close(ctx)
	return nil
}

// wasRefused reports whether a request was turned away for good.
func wasRefused(err error) bool {
	for _, refusal := range []error{
		zk.ErrNoNode, zk.ErrNodeExists, zk.ErrNotEmpty, zk.ErrNoAuth, zk.ErrAuthFailed, zk.ErrInvalidACL,
		zk.ErrInvalidPath, zk.ErrBadArguments, zk.ErrNoChildrenForEphemerals,
	} {
		if errors.Is(err, refusal) {
			return true
		}
	}
	return false
}

// classify tells an outage from a refusal.
func classify(err error) error {
	switch {
	case err == nil, errors.Is(err, driver.ErrLost), errors.Is(err, result.ErrDamaged), errors.As(err, new(turn.DisagreementError)):
		return err
	case errors.Is(err, zk.ErrNoAuth), errors.Is(err, zk.ErrAuthFailed):
		return fmt.Errorf("%w; check the user and password, as in zk://USER:PASSWORD@HOST, and that the ACL above the locks lets that user create, read and delete", err)
	case errors.Is(err, zk.ErrInvalidPath), errors.Is(err, zk.ErrBadArguments), errors.Is(err, zk.ErrNoChildrenForEphemerals):
		return fmt.Errorf("%w: with an empty prefix it must be a ZooKeeper path, such as /locks/job: %w", driver.ErrInvalidName, err)
	}
	return dialer.Failure(err)
}
