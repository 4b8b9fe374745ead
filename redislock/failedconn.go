package redislock

import (
	"context"
	"errors"
	"net"

	"github.com/distlock/distlock/internal/dialer"
)

// deferDialErrors makes a failed dial return a connection whose first use fails.
// Otherwise go-redis would print the failure through a logger that the whole process shares.
func deferDialErrors(dial dialer.Func) dialer.Func {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		if err == nil {
			return conn, nil
		}
		if failure, ok := errors.AsType[*net.OpError](err); !ok || failure.Op != "dial" {
			err = &net.OpError{Op: "dial", Net: network, Err: err}
		}
		conn, _ = net.Pipe()
		return failedConn{conn, err}, nil
	}
}

// A failedConn stands for a connection that could not be made.
type failedConn struct {
	net.Conn // an unused pipe, for the methods that do no I/O
	err      error
}

func (c failedConn) Read([]byte) (int, error)  { return 0, c.err }
func (c failedConn) Write([]byte) (int, error) { return 0, c.err }
