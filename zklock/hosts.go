package zklock

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/dialer"
)

// roundPause follows each round in which no server gave a session. The client's own is a second.
const roundPause = 100 * time.Millisecond

// hosts chooses and dials the servers. Unlike the client's own provider it
// looks a name up at each dial, so it follows servers that move.
type hosts struct {
	sockets  *dialer.Set
	connect  dialer.Func
	patience time.Duration // for a dial and its handshake
	life     context.Context
	endLife  context.CancelFunc

	// Only the client's goroutine uses these.
	servers        []string
	next, failures int

	granted atomic.Int64 // the session timeout of the latest handshake
	mu      sync.Mutex
	current net.Conn
	failure error
}

func newHosts(config driver.Config, secure *tls.Config) *hosts {
	h := &hosts{sockets: dialer.New(config.Dial), patience: config.Timeout}
	h.connect = dialer.WithTLS(h.sockets.Dial, secure)
	h.life, h.endLife = context.WithCancel(context.Background())
	return h
}

func (h *hosts) Init(servers []string) error { h.servers = servers; return nil }
func (h *hosts) Len() int                    { return len(h.servers) }
func (h *hosts) Connected()                  { h.failures = 0 }

// Next ends a round only at Close, since that is where the client looks whether it was closed.
func (h *hosts) Next() (server string, endOfRound bool) {
	h.next = (h.next + 1) % len(h.servers)
	return h.servers[h.next], h.life.Err() != nil
}

func (h *hosts) dial(network, address string, _ time.Duration) (net.Conn, error) {
	h.dropper()() // the client leaves open the socket of an expired session
	if h.failures++; h.failures > len(h.servers) {
		h.failures = 1
		select {
		case <-time.After(roundPause):
		case <-h.life.Done():
		}
	}
	deadline := time.Now().Add(h.patience)
	ctx, cancel := context.WithDeadline(h.life, deadline)
	defer cancel()
	conn, err := h.connect(ctx, network, address)
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.current, h.failure = conn, err; err != nil {
		return nil, err
	}
	return &socket{Conn: conn, hosts: h, greetBy: deadline}, nil
}

// dropper returns a function that closes the socket of this moment, so that the client moves on.
func (h *hosts) dropper() func() {
	h.mu.Lock()
	defer h.mu.Unlock()
	conn := h.current
	if secured, ok := conn.(*tls.Conn); ok {
		conn = secured.NetConn() // a goodbye could block
	}
	return func() {
		if conn != nil {
			_ = conn.Close()
		}
	}
}

func (h *hosts) lastFailure() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.failure
}

func (h *hosts) grantedTimeout() time.Duration { return time.Duration(h.granted.Load()) }

// greetingSize covers the first reply's length, protocol version and session timeout.
const greetingSize = 12

// A socket reads the granted timeout from the handshake, and bounds that
// handshake, for which the client would wait nearly seven session timeouts.
type socket struct {
	net.Conn
	hosts    *hosts
	greetBy  time.Time
	greeting []byte
}

func (s *socket) SetReadDeadline(deadline time.Time) error {
	if len(s.greeting) < greetingSize {
		deadline = s.greetBy
	}
	return s.Conn.SetReadDeadline(deadline)
}

func (s *socket) Read(buffer []byte) (int, error) {
	n, err := s.Conn.Read(buffer)
	if len(s.greeting) < greetingSize {
		if s.greeting = append(s.greeting, buffer[:n]...); len(s.greeting) >= greetingSize {
			if milliseconds := int32(binary.BigEndian.Uint32(s.greeting[8:])); milliseconds > 0 {
				s.hosts.granted.Store(int64(time.Duration(milliseconds) * time.Millisecond))
			}
		}
	}
	return n, err
}
