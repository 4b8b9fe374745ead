// Package faultnet puts a loopback proxy with switchable faults on the path of
// every connection that is dialled through it.
package faultnet

import (
	"cmp"
	"context"
	"net"
	"sync"
	"syscall"
	"time"
)

// A Network is the link between one client and all its servers. Faults add up until Heal.
type Network struct {
	listener net.Listener
	pairing  sync.Mutex // one dial and accept at a time, so that the two ends match
	pumps    sync.WaitGroup

	mu       sync.Mutex
	changed  *sync.Cond
	links    map[*link]struct{}
	closed   bool
	faults   faults
	requests int
	pending  int    // requests that are held back
	target   string // set by Redirect
}

type faults struct {
	holdRequests, holdReplies bool
	dropReplies, refuse       bool
	delay                     time.Duration
	loseReplyIn               int // counts replies down to the one that is lost; 0 for none
}

// New returns a healthy network.
func New() (*Network, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	n := &Network{listener: listener, links: map[*link]struct{}{}}
	n.changed = sync.NewCond(&n.mu)
	return n, nil
}

// Dial connects to address through the proxy.
func (n *Network) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	server, err := n.dialServer(ctx, network, address)
	if err != nil {
		return nil, err
	}
	near, far, err := n.socketPair()
	if err != nil {
		_ = server.Close()
		return nil, err
	}
	if !n.connect(far, server) {
		_ = near.Close()
		return nil, &net.OpError{Op: "dial", Net: network, Addr: server.RemoteAddr(), Err: syscall.ECONNREFUSED}
	}
	return nearEnd{near.(*net.TCPConn), server.RemoteAddr()}, nil
}

// nearEnd gives the server's address, which a client may dial again.
type nearEnd struct {
	*net.TCPConn
	server net.Addr
}

func (e nearEnd) RemoteAddr() net.Addr { return e.server }

func (n *Network) socketPair() (near, far net.Conn, err error) {
	n.pairing.Lock()
	defer n.pairing.Unlock()
	if near, err = net.Dial("tcp", n.listener.Addr().String()); err != nil {
		return nil, nil, err
	}
	for {
		if far, err = n.listener.Accept(); err != nil {
			_ = near.Close()
			return nil, nil, err
		}
		if far.RemoteAddr().String() == near.LocalAddr().String() {
			return near, far, nil
		}
		_ = far.Close() // This client wanted the port's previous owner.
	}
}

// Serve passes the connections that reach listener on to address, for clients
// that cannot be given a dialer. It returns when listener is closed.
func (n *Network) Serve(listener net.Listener, address string) {
	for {
		client, err := listener.Accept()
		if err != nil {
			return
		}
		if server, err := n.dialServer(context.Background(), "tcp", address); err == nil {
			n.connect(client, server)
		} else {
			_ = client.Close()
		}
	}
}

// Redirect sends new connections to address, whichever one is dialled. Open connections stay as they are.
func (n *Network) Redirect(address string) { n.change(func() { n.target = address }) }

// dialServer does not trouble the server while the network is cut. A client that is
// refused at once soon tries again, and Postgres would start a process for each attempt.
func (n *Network) dialServer(ctx context.Context, network, address string) (net.Conn, error) {
	n.mu.Lock()
	target, refuse := cmp.Or(n.target, address), n.faults.refuse
	n.mu.Unlock()
	if refuse {
		return nil, &net.OpError{Op: "dial", Net: network, Err: syscall.ECONNREFUSED}
	}
	return new(net.Dialer).DialContext(ctx, network, target)
}

func (n *Network) change(apply func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	apply()
	n.changed.Broadcast()
}

// Blackhole keeps the sockets open and passes nothing. As with TCP, what was sent arrives after Heal.
func (n *Network) Blackhole() {
	n.change(func() { n.faults.holdRequests, n.faults.holdReplies = true, true })
}

// HoldRequests is a blackhole for what the client sends only.
func (n *Network) HoldRequests() { n.change(func() { n.faults.holdRequests = true }) }

// DropReplies passes requests and discards their answers. Heal cuts the connections that lost some.
func (n *Network) DropReplies() { n.change(func() { n.faults.dropReplies = true }) }

// LoseReply passes that many replies, discards the next, and cuts its connection.
func (n *Network) LoseReply(after int) { n.change(func() { n.faults.loseReplyIn = after + 1 }) }

// Delay holds back everything for that long, each way.
func (n *Network) Delay(delay time.Duration) { n.change(func() { n.faults.delay = delay }) }

// Cut closes every connection, and refuses new ones.
func (n *Network) Cut() {
	n.change(func() {
		n.faults.refuse = true
		for l := range n.links {
			l.cut()
		}
	})
}

// Strand closes the client's end of each connection that has requests held
// back, and heals the network. Those requests reach the server, however late,
// when deliver is called; it returns once they have been written.
func (n *Network) Strand() (deliver func()) {
	var stranded []*link
	n.change(func() {
		n.faults = faults{}
		for l := range n.links {
			if l.pending > 0 {
				l.stranded, l.orphaned = true, true
				stranded = append(stranded, l)
				_ = l.client.Close()
			}
		}
	})
	return func() {
		n.change(func() {
			for _, l := range stranded {
				l.stranded = false
				n.changed.Broadcast()
				for l.pending > 0 {
					n.changed.Wait()
				}
			}
		})
	}
}

// Heal ends all faults.
func (n *Network) Heal() {
	n.change(func() {
		n.faults = faults{}
		for l := range n.links {
			if l.lostReplies {
				l.cut()
			}
		}
	})
}

// Requests counts the reads from clients so far. That is the number of round
// trips, when a client waits for each answer.
func (n *Network) Requests() int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.requests
}

// Pending counts the requests that have not been passed on yet.
func (n *Network) Pending() int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.pending
}

// Close cuts everything for good.
func (n *Network) Close() {
	n.change(func() { n.closed = true })
	n.Cut()
	_ = n.listener.Close()
	n.pumps.Wait()
}
