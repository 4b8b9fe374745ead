package zklock

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"time"
)

// These are offsets in the two packets of the handshake, counted from the length that starts each.
const (
	requestZxid      = 8
	requestTimeout   = 16
	requestSessionID = 20
	requestPassword  = 32

	replyTimeout    = 8
	replyTimeoutEnd = 12
)

// A later request has its operation after its length and its number.
const requestOperation, operationAuth, operationSetWatches = 8, 100, 101

// watchesTimeout is how long a reply waits for the client to set its watches again. It may have none.
const watchesTimeout = 100 * time.Millisecond

// closeSessionPacket has a length of 8, the request number 1, and the operation -11.
const closeSessionPacket = "\x00\x00\x00\x08" + "\x00\x00\x00\x01" + "\xff\xff\xff\xf5"

// A socket is a connection to one server. It controls the handshake, for which
// the client has no options: it bounds the wait, reads the granted timeout, and
// abandons a session that must not be resumed. The client uses it from one
// goroutine until the handshake is over.
type socket struct {
	net.Conn
	hosts        *hosts
	deadline     time.Time // of the handshake
	requestSent  bool
	closeSession bool   // the handshake resumes the session only to close it
	reply        []byte // the start of the handshake's reply

	// The client sets a resumed session's watches again with the latest zxid that it has seen. If the reply to
	// another request raced with that, a watch could miss a change. So the first such reply waits for watchesSet.
	resuming   bool
	holdsReply atomic.Bool
	watchesSet chan struct{}
}

// SetReadDeadline bounds the handshake, for which the client would wait nearly seven session timeouts.
func (s *socket) SetReadDeadline(deadline time.Time) error {
	if len(s.reply) < replyTimeoutEnd {
		deadline = s.deadline
	}
	return s.Conn.SetReadDeadline(deadline)
}

func (s *socket) Write(packet []byte) (int, error) {
	if !s.requestSent {
		s.requestSent = true
		s.resuming, s.watchesSet = binary.BigEndian.Uint64(packet[requestSessionID:]) != 0, make(chan struct{}, 1)
		s.editRequest(packet)
	} else if operation := binary.BigEndian.Uint32(packet[requestOperation:]); operation != operationAuth {
		if operation == operationSetWatches && len(s.watchesSet) == 0 {
			s.watchesSet <- struct{}{}
		}
		if s.resuming {
			s.resuming = false
			s.holdsReply.Store(true)
		}
	}
	return s.Conn.Write(packet)
}

// editRequest changes the handshake's request in place.
//
// A session that has been offline for its whole timeout holds no live lease, and
// is abandoned, because the ensemble may have been rebuilt or restored meanwhile.
// A server hangs up on a client that has seen a later zxid than its own, and a
// restored session has nodes that were released after the backup.
func (s *socket) editRequest(request []byte) {
	h := s.hosts
	// The client would ask for what the last server granted.
	binary.BigEndian.PutUint32(request[requestTimeout:], uint32(h.requested.Milliseconds()))
	loginRefused := h.loginRefused.Load()
	if !s.resuming || !loginRefused && time.Since(h.offlineSince) < h.grantedTimeout() {
		return
	}
	clear(request[requestZxid:requestTimeout])
	s.closeSession = !loginRefused && !h.closeSent
	if !s.closeSession {
		// The server answers a wrong password with "expired", and the client then starts a new session.
		clear(request[requestPassword:])
	}
}

func (s *socket) Read(buffer []byte) (int, error) {
	n, err := s.Conn.Read(buffer)
	if s.holdsReply.CompareAndSwap(true, false) {
		select {
		case <-s.watchesSet:
		case <-time.After(watchesTimeout):
		}
	}
	if len(s.reply) >= replyTimeoutEnd {
		return n, err
	}
	h := s.hosts
	if errors.Is(err, io.EOF) {
		h.setFailure(fmt.Errorf("the server hung up, as one does that has no quorum, "+
			"has reached maxClientCnxns, or has lost data: %w", err))
	} else if err != nil {
		h.setFailure(err)
	}
	s.reply = append(s.reply, buffer[:n]...)
	if len(s.reply) < replyTimeoutEnd {
		return n, err
	}
	switch granted := time.Duration(int32(binary.BigEndian.Uint32(s.reply[replyTimeout:]))) * time.Millisecond; {
	case granted <= 0: // The session has expired.
	case s.closeSession:
		// Otherwise the session's nodes would stay for another timeout. The server hangs up when it is done.
		h.closeSent = true
		_ = s.SetDeadline(s.deadline)
		_, _ = io.WriteString(s.Conn, closeSessionPacket)
		_, _ = io.Copy(io.Discard, s.Conn)
		return 0, io.EOF
	default:
		h.granted.Store(int64(granted))
	}
	return n, err
}
