package dialer_test

import (
	"context"
	"errors"
	"io"
	"net"
	"testing"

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
