// Package dialer remembers the connections that a client library makes, so that
// a driver can end calls which that library gives no way to interrupt.
package dialer

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"syscall"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/tasks"
)

// Func makes a connection.
type Func = func(ctx context.Context, network, address string) (net.Conn, error)

// A Set dials, and keeps the connections that are still open.
type Set struct {
	dial  Func
	life  context.Context
	end   context.CancelFunc
	mu    sync.Mutex
	conns map[*member]struct{}
}

// New returns an empty set that dials through dial.
func New(dial Func) *Set {
	life, end := context.WithCancel(context.Background())
	return &Set{dial: dial, life: life, end: end, conns: map[*member]struct{}{}}
}

// Dial makes a connection that belongs to the set.
func (s *Set) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	if s.life.Err() != nil {
		return nil, net.ErrClosed
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.life, cancel)()
	conn, err := s.dial(ctx, network, address)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.life.Err() != nil {
		_ = conn.Close()
		return nil, net.ErrClosed
	}
	tracked := &member{Conn: conn, set: s}
	s.conns[tracked] = struct{}{}
	if socket, ok := conn.(syscall.Conn); ok {
		return socketMember{tracked, socket}, nil
	}
	return tracked, nil
}

// Drop closes the connections that are open now.
func (s *Set) Drop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for tracked := range s.conns {
		_ = tracked.Conn.Close()
	}
	clear(s.conns)
}

// Close drops all connections and refuses new ones.
func (s *Set) Close() {
	s.end()
	s.Drop()
}

type member struct {
	net.Conn
	set *Set
}

func (m *member) Close() error {
	m.set.mu.Lock()
	delete(m.set.conns, m)
	m.set.mu.Unlock()
	return m.Conn.Close()
}

// socketMember lets a pool see that an idle connection is dead before it uses it.
type socketMember struct {
	*member
	syscall.Conn
}

// WithTLS returns dial with a TLS handshake added, or as it is if config is nil.
func WithTLS(dial Func, config *tls.Config) Func {
	if config == nil {
		return dial
	}
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		named := config.Clone()
		if named.ServerName == "" {
			named.ServerName, _, _ = net.SplitHostPort(address)
		}
		secured := tls.Client(conn, named)
		if err := secured.HandshakeContext(ctx); err != nil {
			_ = conn.Close()
			return nil, err
		}
		return secured, nil
	}
}

// Reach proves that one of addresses takes a connection. It gives the cause at
// once, for client libraries that would keep trying in silence.
func Reach(ctx context.Context, dial Func, addresses []string) error {
	_, err := tasks.First(ctx, addresses, func(ctx context.Context, address string) (struct{}, error) {
		conn, err := dial(ctx, "tcp", address)
		if err == nil {
			_ = conn.Close()
		}
		return struct{}{}, err
	})
	if err != nil {
		return Failure(err)
	}
	return nil
}

// Failure marks an error of the network as an outage, unless one side
// refused the other's certificate, which waiting will not cure.
func Failure(err error) error {
	if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); untrusted {
		return fmt.Errorf("%w; give the authority that signed it (tls_ca, or sslrootcert for Postgres), "+
			"and use a host name that it lists", err)
	}
	// Package crypto/tls has no type for the alerts that it receives.
	if alert, ok := errors.AsType[*net.OpError](err); ok && alert.Op == "remote error" && strings.Contains(alert.Error(), "certificate") {
		return fmt.Errorf("%w; give a client certificate that the server trusts "+
			"(tls_cert and tls_key, or sslcert and sslkey for Postgres)", err)
	}
	return fmt.Errorf("%w: %w", driver.ErrUnavailable, err)
}
