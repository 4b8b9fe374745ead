package zklock

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-zookeeper/zk"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/dialer"
	"github.com/distlock/distlock/internal/lockurl"
	"github.com/distlock/distlock/internal/tasks"
)

// closeTimeout bounds the wait for the server to close the session, so that Close has time left during an outage.
const closeTimeout = 200 * time.Millisecond

// A connection wraps the client. It adds contexts, and it tracks which session
// answered a request and how long that session can be relied on.
type connection struct {
	*hosts
	client  *zk.Conn
	watches watches
	tasks   tasks.Group

	mu      sync.Mutex // guards the fields below
	session *session
	online  chan struct{} // closed while a server has the session
	// timeout is the session timeout that holds rely on. It is the latest one granted,
	// but never more than firstTimeout, from which the core plans its renewals.
	timeout, firstTimeout time.Duration
	holders               map[*claim]struct{}
}

// A session identifies one ZooKeeper session, because the client replaces an expired one without an error.
type session struct {
	confirmed time.Time    // when its newest answered write was sent; guarded by connection.mu
	zxid      atomic.Int64 // the highest that its evidence has shown
}

func dial(ctx context.Context, ensemble Config, config driver.Config) (*connection, error) {
	servers := lockurl.Addresses(ensemble.Servers, "2181")
	if err := dialer.Reach(ctx, dialer.WithTLS(config.Dial, ensemble.TLS), servers); err != nil {
		return nil, err
	}
	c := &connection{hosts: newHosts(config, ensemble.TLS), session: &session{}, online: make(chan struct{})}
	c.watches.nodes, c.holders = map[string]*watch{}, map[*claim]struct{}{}
	client, events, err := zk.Connect(servers, config.TTL,
		zk.WithHostProvider(c.hosts), zk.WithDialer(c.dial), zk.WithEventCallback(c.handleEvent),
		zk.WithLogger(c.hosts), zk.WithLogInfo(false))
	if err != nil {
		return nil, err
	}
	c.client = client
	c.tasks.Go(func() {
		for range events { // The channel closes when the client's goroutines have ended.
		}
	})
	return c, nil
}

// handleEvent runs on the client's goroutine, before any later reply is passed on.
func (c *connection) handleEvent(event zk.Event) {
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
		c.setTimeoutLocked(c.grantedTimeout())
		close(c.online)
	case zk.StateExpired:
		c.session = &session{}
	}
}

// setTimeoutLocked records the timeout of a new handshake. A shorter one ends every
// hold, because the server may now expire the session sooner than the core was promised.
func (c *connection) setTimeoutLocked(granted time.Duration) {
	c.firstTimeout = cmp.Or(c.firstTimeout, granted)
	if granted < c.timeout {
		for holder := range c.holders {
			holder.listener.Lost()
		}
	}
	c.timeout = min(granted, c.firstTimeout)
}

// checkTimeout returns an error if locks cannot be granted under the session timeout of the latest handshake.
func (c *connection) checkTimeout() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch granted := c.grantedTimeout(); {
	case granted > c.requested:
		return refusal{fmt.Errorf("a TTL of %v cannot be kept: "+
			"this ZooKeeper has no session shorter than %v, so choose that or more, or lower its minSessionTimeout", c.requested, granted)}
	case granted < c.firstTimeout/5: // The core's safety margin, a tenth of the first timeout, would take most of it.
		return refusal{fmt.Errorf("ZooKeeper now grants sessions of %v, and this Locker was opened with one of %v: "+
			"raise maxSessionTimeout again, or open a new Locker", granted, c.firstTimeout)}
	}
	return nil
}

// addHolder registers a hold. Call it before expires, so that the holder hears of any shorter timeout that expires missed.
func (c *connection) addHolder(holder *claim) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.holders[holder] = struct{}{}
}

func (c *connection) removeHolder(holder *claim) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.holders, holder)
}

func (c *connection) state() (*session, <-chan struct{}) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.session, c.online
}

// awaitSession waits until a server has the session. This keeps requests from piling up in the client during an outage.
func (c *connection) awaitSession(ctx context.Context) (*session, error) {
	_, online := c.state()
	select {
	case <-online:
		current, _ := c.state()
		return current, nil
	case <-c.ctx.Done():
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
	c.abandonIfLoginRefused(err)
	return classify(err)
}

// write runs a call that goes through the leader and a quorum, and so proves
// that the session lives. It fails if another session may have answered.
func (c *connection) write(expected *session, call func() error) error {
	sent := time.Now()
	err := call()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.session != expected {
		return zk.ErrSessionExpired
	}
	if wentThroughQuorum(err) && sent.After(expected.confirmed) {
		expected.confirmed = sent
	}
	return err
}

// barrier is a write that changes nothing. After it, reads show all that
// happened before it, and no request of an earlier connection can still take effect.
// Sync is not enough, because a deposed leader answers it.
func (c *connection) barrier(expected *session) error {
	err := c.write(expected, func() error {
		_, err := c.client.Multi(&zk.CheckVersionRequest{Path: "/", Version: -1})
		return err
	})
	if wentThroughQuorum(err) {
		return nil
	}
	return err
}

// expires returns the earliest time at which the session may expire, or zero if it has ended.
func (c *connection) expires(expected *session) time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.session != expected {
		return time.Time{}
	}
	return expected.confirmed.Add(reliable(c.timeout))
}

// reliable returns the part of a session timeout that a holder can rely on. It leaves out one interval
// of the client's pings, because a follower reports a session's activity to the leader late, and may fail before it does.
func reliable(timeout time.Duration) time.Duration { return timeout * 2 / 3 }

func (c *connection) Close(ctx context.Context) error {
	c.cancel()
	bounded, cancel := context.WithTimeout(ctx, closeTimeout)
	defer cancel()
	_, _ = tasks.Await(bounded, &c.tasks, func() (struct{}, error) { c.client.Close(); return struct{}{}, nil })
	c.sockets.Close()
	c.tasks.Close(ctx)
	return nil
}
