package dialer_test

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/dialer"
)

// A user's dial function may return a value that cannot be a map's key.
type incomparable struct {
	net.Conn
	_ func()
}

func TestCloseEndsAnyKindOfConnectionAndRefusesMore(t *testing.T) {
	near, far := net.Pipe()
	set := dialer.New(func(context.Context, string, string) (net.Conn, error) { return incomparable{Conn: near}, nil })
	if _, err := set.Dial(t.Context(), "", ""); err != nil {
		t.Fatal(err)
	}
	set.Close()
	if _, err := far.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		t.Errorf("the other end: %v", err)
	}
	if _, err := set.Dial(t.Context(), "", ""); !errors.Is(err, net.ErrClosed) {
		t.Errorf("a later dial: %v", err)
	}
}

func TestServerThatRefusesOurCertificateIsNoOutage(t *testing.T) {
	const certificateRequired, internalError = 116, 80
	for alert, outage := range map[byte]bool{certificateRequired: false, internalError: true} {
		near, far := net.Pipe()
		go func() { _, _ = io.Copy(io.Discard, far) }()
		go func() { _, _ = far.Write([]byte{21, 3, 3, 0, 2, 2, alert}) }() // a TLS record with a fatal alert
		dial := dialer.WithTLS(func(context.Context, string, string) (net.Conn, error) { return near, nil }, &tls.Config{})
		err := dialer.Reach(t.Context(), dial, []string{"server.test:1"})
		if errors.Is(err, driver.ErrUnavailable) != outage || strings.Contains(err.Error(), "tls_cert") == outage {
			t.Errorf("alert %d: %v", alert, err)
		}
	}
}
