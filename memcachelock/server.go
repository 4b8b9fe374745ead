package memcachelock

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"slices"
	"strings"

	"github.com/distlock/distlock/internal/dialer"
)

// A server is the one that a URL names. It does what the client cannot: log in,
// read settings, and look the host up for each new connection.
type server struct {
	address        string
	dial           dialer.Func
	user, password string
}

func (server) Network() string                         { return "tcp" }
func (at server) String() string                       { return at.address }
func (at server) PickServer(string) (net.Addr, error)  { return &at, nil }
func (at server) Each(call func(net.Addr) error) error { return call(&at) }

func (at server) connect(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := at.dial(ctx, network, address)
	if err != nil || at.user+at.password == "" {
		return conn, err
	}
	// A login looks like a "set". A server that expects none would store the password, so it is asked first.
	reply, err := converse(ctx, conn, "get distlock:%login\r\n")
	if err == nil && slices.Contains(reply, "CLIENT_ERROR unauthenticated") {
		login := at.user + " " + at.password
		reply, err = converse(ctx, conn, fmt.Sprintf("set login 0 0 %d\r\n%s\r\n", len(login), login))
	}
	if err != nil || !slices.Contains(reply, "STORED") {
		_ = conn.Close()
		return nil, cmp.Or(err, errLogin)
	}
	return conn, nil
}

// converse returns the lines of the reply: any statistics, and one more.
func converse(ctx context.Context, conn net.Conn, request string) (reply []string, err error) {
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if _, err := io.WriteString(conn, request); err != nil {
		return nil, err
	}
	lines := bufio.NewScanner(conn)
	for lines.Scan() {
		if reply = append(reply, lines.Text()); !strings.HasPrefix(lines.Text(), "STAT ") {
			return reply, nil
		}
	}
	return nil, cmp.Or(lines.Err(), io.ErrUnexpectedEOF)
}

// examine refuses a server on which locks cannot work, and warns of one that evicts.
func (s *store) examine(ctx context.Context, at server, logger *slog.Logger) error {
	conn, err := at.connect(ctx, at.Network(), at.address)
	if err != nil {
		return s.explain(err)
	}
	defer func() { _ = conn.Close() }()
	settings, err := converse(ctx, conn, "stats settings\r\n")
	switch {
	case err != nil:
		return s.explain(err)
	case slices.Contains(settings, "STAT cas_enabled no"):
		return errors.New("this Memcached has no compare-and-swap, so no lock could be taken: start it without --disable-cas")
	case !slices.Contains(settings, "STAT evictions off"):
		logger.Warn("distlock: this Memcached may evict when its memory is full, and " + evictionRisk)
	}
	logger.Info("distlock: Memcached forgets its locks in a restart or a flush, and gives no tokens that would keep an earlier holder out")
	return nil
}
