package memcachelock

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/distlock/distlock/internal/dialer"
)

const (
	// serverIDKey holds a random value that tells one server's data from another's.
	// It is a stored format. A process id and a start time would not do, because
	// containers share them, and several proxies may lead to one server.
	serverIDKey      = "distlock:%server"
	serverIDLifetime = 24 * 60 * 60

	// end is the last line of a reply to "get" or "stats".
	end = "END\r\n"

	// probes is how many extra connections Open makes to look for a second server.
	probes = 4
	// probeTimeout bounds those connections together.
	probeTimeout = time.Second
)

// A server is the Memcached server that a URL names. It does what the client cannot: log in,
// read settings, look the host up for each new connection, and check that all
// connections reach the same server.
type server struct {
	address        string
	dial           dialer.Func
	tls            *tls.Config
	user, password string
	ttl            time.Duration
	closeIdle      func() error // closes the client's idle connections

	mu sync.Mutex // guards the fields below, and the use of reference
	// reference is an idle connection that shows whether the server in use is still running.
	reference net.Conn
	id        string // what reference last found under serverIDKey
}

func (*server) Network() string                          { return "tcp" }
func (srv *server) String() string                       { return srv.address }
func (srv *server) PickServer(string) (net.Addr, error)  { return srv, nil }
func (srv *server) Each(call func(net.Addr) error) error { return call(srv) }

func (srv *server) connect(ctx context.Context, _, _ string) (net.Conn, error) {
	conn, err := srv.connectThrough(ctx, srv.dial)
	if err != nil {
		return nil, err
	}
	return &evictionsConn{Conn: conn}, nil
}

// connectThrough returns a connection to the server in use, or to its successor if that server has stopped.
func (srv *server) connectThrough(ctx context.Context, dial dialer.Func) (net.Conn, error) {
	for {
		conn, err := dialer.WithTLS(dial, srv.tls)(ctx, srv.Network(), srv.address)
		if err != nil {
			return nil, err
		}
		switch kept, err := srv.verify(ctx, conn); {
		case err != nil:
			_ = conn.Close()
			return nil, err
		case !kept:
			return conn, nil
		}
	}
}

// verify logs in, and compares the server behind conn with the one in use. If no
// server is in use any more, it keeps conn as the new reference.
func (srv *server) verify(ctx context.Context, conn net.Conn) (kept bool, err error) {
	if err := srv.logIn(ctx, conn); err != nil {
		return false, err
	}
	id, err := serverID(ctx, conn)
	if err != nil {
		return false, err
	}
	srv.mu.Lock()
	defer srv.mu.Unlock()
	if srv.reference != nil {
		if id == srv.id {
			return false, nil
		}
		// Either this is another server, or the item was flushed, evicted or has expired.
		// A silent server may only be slow, so it counts as stopped once its holds have run out.
		bounded, cancel := context.WithTimeout(context.WithoutCancel(ctx), srv.ttl)
		defer cancel()
		if current, err := serverID(bounded, srv.reference); err == nil {
			srv.id = current
			if id, err = serverID(ctx, conn); err == nil && id != current {
				err = errSeveralServers
			}
			return false, err
		}
		_, _ = srv.reference.Close(), srv.closeIdle()
	}
	srv.reference, srv.id = conn, id
	return true, nil
}

func (srv *server) logIn(ctx context.Context, conn net.Conn) error {
	if srv.user+srv.password == "" {
		return nil
	}
	// A login looks like a "set". A server that expects none would store the password, so it is asked first.
	reply, err := roundTrip(ctx, conn, "get distlock:%login\r\n")
	switch {
	case err != nil:
		return err
	case strings.HasSuffix(reply, end):
		return errLogin
	case reply != "CLIENT_ERROR unauthenticated\r\n":
		return unexpected(reply)
	}
	login := srv.user + " " + srv.password
	reply, err = roundTrip(ctx, conn, fmt.Sprintf("set login 0 0 %d\r\n%s\r\n", len(login), login))
	if err == nil && reply != "STORED\r\n" {
		return errLogin
	}
	return err
}

// serverID returns the reply that has the server's id, and gives the server one if it has none and has room for it.
func serverID(ctx context.Context, conn net.Conn) (string, error) {
	const get = "get " + serverIDKey + "\r\n"
	reply, err := roundTrip(ctx, conn, get)
	if reply == end {
		id := rand.Text()
		_, err = roundTrip(ctx, conn, fmt.Sprintf("add %s 0 %d %d\r\n%s\r\n", serverIDKey, serverIDLifetime, len(id), id))
		if err == nil {
			reply, err = roundTrip(ctx, conn, get)
		}
	}
	if err == nil && !strings.HasSuffix(reply, end) {
		err = unexpected(reply)
	}
	return reply, err
}

func roundTrip(ctx context.Context, conn net.Conn, request string) (reply string, _ error) {
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if _, err := io.WriteString(conn, request); err != nil {
		return "", err
	}
	return readReply(bufio.NewReader(conn))
}

// readReply reads any items or statistics, and one more line.
func readReply(from *bufio.Reader) (string, error) {
	var reply strings.Builder
	for {
		line, err := from.ReadSlice('\n')
		reply.Write(line)
		var size int64
		if err == nil && bytes.HasPrefix(line, []byte("STAT ")) {
			continue
		} else if _, noItem := fmt.Sscanf(string(line), "VALUE %s %d %d", new(string), new(int64), &size); noItem != nil {
			return reply.String(), err
		}
		if _, err := io.CopyN(&reply, from, size+int64(len("\r\n"))); err != nil {
			return "", err
		}
	}
}

// preflight refuses an address at which locks cannot work, and warns of a server that evicts.
func (srv *server) preflight(ctx context.Context, logger *slog.Logger) error {
	srv.mu.Lock()
	settings, err := roundTrip(ctx, srv.reference, "stats settings\r\n")
	srv.mu.Unlock()
	switch {
	case err != nil:
		return err
	case strings.Contains(settings, "STAT cas_enabled no"):
		return errNoCAS
	case !strings.Contains(settings, "STAT evictions off"):
		logger.Warn("distlock: this Memcached may evict when its memory is full, and grants no lock for a TTL after each eviction; " + evictionCure)
	}
	logger.Info("distlock: Memcached gives no tokens that would keep a frozen holder out")
	return srv.checkOneServer(ctx)
}

// checkOneServer looks for a second server behind the address. It ignores an address that does not answer.
func (srv *server) checkOneServer(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	dial := dialer.Rotate(srv.dial)
	for range probes {
		if conn, err := srv.connectThrough(ctx, dial); err == nil {
			_ = conn.Close()
		} else if errors.Is(err, errSeveralServers) {
			return err
		}
	}
	return nil
}
