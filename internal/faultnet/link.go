package faultnet

import (
	"bytes"
	"context"
	"net"
	"runtime/pprof"
	"time"
)

// A link is one proxied connection. The network's mutex guards its fields.
type link struct {
	network        *Network
	client, server net.Conn
	gone           bool
	lostReplies    bool
	stranded       bool // its requests are held back whatever the network does
	orphaned       bool // its server must not learn that the client has left
	pending        int
}

// A chunk with no data is the end of the stream, and is held back like any other.
type chunk struct {
	data []byte
	due  time.Time
}

func (n *Network) connect(client, server net.Conn) bool {
	l := &link{network: n, client: client, server: server}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed || n.faults.refuse {
		l.cut()
		return false
	}
	n.links[l] = struct{}{}
	for _, request := range []bool{true, false} {
		chunks := make(chan chunk, 256)
		for _, pump := range []func(bool, chan chunk){l.read, l.write} {
			n.pumps.Go(func() {
				// Labels tell whose a goroutine is, and these are not the dialler's.
				pprof.SetGoroutineLabels(context.Background())
				pump(request, chunks)
			})
		}
	}
	return true
}

func (l *link) cut() {
	l.gone = true
	_ = l.client.Close()
	_ = l.server.Close()
	delete(l.network.links, l)
}

func (l *link) ends(request bool) (from, to net.Conn) {
	if request {
		return l.client, l.server
	}
	return l.server, l.client
}

func (l *link) read(request bool, chunks chan chunk) {
	defer close(chunks)
	n := l.network
	from, _ := l.ends(request)
	buffer := make([]byte, 32<<10)
	for {
		size, _ := from.Read(buffer)
		n.mu.Lock()
		if request && size > 0 {
			n.requests++
			n.pending++
			l.pending++
		}
		due := time.Now().Add(n.faults.delay)
		n.mu.Unlock()
		chunks <- chunk{data: bytes.Clone(buffer[:size]), due: due}
		if size == 0 {
			return
		}
	}
}

func (l *link) write(request bool, chunks chan chunk) {
	_, to := l.ends(request)
	for c := range chunks {
		time.Sleep(time.Until(c.due))
		admitted, counted := l.admit(request, c), request && len(c.data) > 0
		if counted { // before the write, so that a request which has been answered never counts as held back
			l.network.change(func() { l.network.pending-- })
		}
		if admitted {
			_, _ = to.Write(c.data) // the reader of that side meets the same failure
		}
		if counted {
			l.network.change(func() { l.pending-- })
		}
	}
}

// admit waits while c is held back, and reports whether to pass it on.
func (l *link) admit(request bool, c chunk) bool {
	n := l.network
	n.mu.Lock()
	defer n.mu.Unlock()
	for !l.gone && (request && (n.faults.holdRequests || l.stranded) || !request && n.faults.holdReplies) {
		n.changed.Wait()
	}
	switch {
	case l.gone, l.orphaned && request == (len(c.data) == 0):
		return false
	case len(c.data) == 0:
	case request:
		return true
	case n.faults.dropReplies || l.lostReplies:
		l.lostReplies = true
		return false
	case n.faults.loseReplyIn != 1:
		n.faults.loseReplyIn = max(n.faults.loseReplyIn-1, 0)
		return true
	default:
		n.faults.loseReplyIn = 0
	}
	l.cut()
	n.changed.Broadcast()
	return false
}
