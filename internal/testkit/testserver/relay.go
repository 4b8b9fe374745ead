package testserver

import (
	"net"
	"testing"

	"github.com/distlock/distlock/internal/faultnet"
)

// A relay is a proxy for the port on which a server's peers reach it, so that a test can cut them off.
type relay struct {
	network *faultnet.Network
	port    int
}

func newRelay(t testing.TB, target int) relay {
	t.Helper()
	port := reservePort(t)
	network, err := faultnet.New()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(network.Close)
	listener, err := net.Listen("tcp", address(port))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	go network.Serve(listener, address(target))
	return relay{network, port}
}
