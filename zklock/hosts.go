package zklock

import (
	"context"
	"crypto/tls"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/dialer"
	"github.com/distlock/distlock/internal/tasks"
)

// retryPause follows each round in which no server gave a session. The client's own pause is a second.
const retryPause = 100 * time.Millisecond

// hosts chooses and dials the servers. Unlike the client's own zk.HostProvider, it
// looks a name up at each dial, so it follows servers that move.
type hosts struct {
	sockets     *dialer.Set
	connect     dialer.Func
	dialTimeout time.Duration // bounds a dial and its handshake
	requested   time.Duration // the session timeout that every handshake asks for
	ctx         context.Context
	cancel      context.CancelFunc

	// Only the client's goroutine uses these.
	servers        []string
	next, failures int
	offlineSince   time.Time // zero while a server has the session
	closeSent      bool      // a server was asked to close the session that is being abandoned

	granted      atomic.Int64 // the session timeout of the latest handshake
	loginRefused atomic.Bool  // a server has refused the session for lack of a login
	mu           sync.Mutex   // guards conn and failure
	conn         net.Conn
	failure      error // why the latest dial or handshake failed
}

func newHosts(config driver.Config, secure *tls.Config) *hosts {
	h := &hosts{sockets: dialer.New(config.Dial), dialTimeout: config.Timeout, requested: config.TTL}
	h.connect = dialer.WithTLS(dialer.Rotate(h.sockets.Dial), secure)
	h.ctx, h.cancel = context.WithCancel(context.Background())
	return h
}

func (h *hosts) Init(servers []string) error { h.servers = servers; return nil }
func (h *hosts) Len() int                    { return len(h.servers) }

func (h *hosts) Connected() {
	h.failures, h.offlineSince, h.closeSent = 0, time.Time{}, false
	h.loginRefused.Store(false)
	h.setFailure(nil)
}

// Printf receives the client's log, which is the only place where the errors of the client's own requests show.
func (h *hosts) Printf(_ string, values ...any) {
	for _, value := range values {
		if err, ok := value.(error); ok {
			h.abandonIfLoginRefused(err)
		}
	}
}

// abandonIfLoginRefused gives up a session in which the server refuses every request.
// Its nodes cannot be deleted, and each reconnection would keep them alive.
func (h *hosts) abandonIfLoginRefused(err error) {
	if errorCode(err) == codeLoginRequired {
		h.loginRefused.Store(true)
		h.disconnectFunc()()
	}
}

// Next reports the end of a round only after Close, because only then does the client check whether it was closed.
func (h *hosts) Next() (server string, endOfRound bool) {
	h.next = (h.next + 1) % len(h.servers)
	return h.servers[h.next], h.ctx.Err() != nil
}

func (h *hosts) dial(network, address string, _ time.Duration) (net.Conn, error) {
	h.disconnectFunc()() // The client leaves the socket of an expired session open.
	if h.offlineSince.IsZero() {
		h.offlineSince = time.Now()
	}
	h.failures++
	if h.failures > len(h.servers) {
		h.failures = 1
		tasks.Sleep(h.ctx, retryPause)
	}
	deadline := time.Now().Add(h.dialTimeout)
	ctx, cancel := context.WithDeadline(h.ctx, deadline)
	defer cancel()
	conn, err := h.connect(ctx, network, address)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.conn = conn
	if err != nil {
		h.failure = err
		return nil, err
	}
	return &socket{Conn: conn, hosts: h, deadline: deadline}, nil
}

// disconnectFunc returns a function that closes the socket that is in use now, so that the client tries the next server.
func (h *hosts) disconnectFunc() func() {
	h.mu.Lock()
	defer h.mu.Unlock()
	conn := h.conn
	if secured, ok := conn.(*tls.Conn); ok {
		conn = secured.NetConn() // Closing a TLS connection writes to it, which could block.
	}
	return func() {
		if conn != nil {
			_ = conn.Close()
		}
	}
}

func (h *hosts) setFailure(err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.failure = err
}

func (h *hosts) lastFailure() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.failure
}

func (h *hosts) grantedTimeout() time.Duration { return time.Duration(h.granted.Load()) }
