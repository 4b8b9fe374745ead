package idempotency

import (
	"bufio"
	"fmt"
	"net"
	"net/http"
)

// A recorder is the handler's ResponseWriter. It buffers the response until the response is
// saved, so that a client which has received it can rely on the replay. Part of it is sent
// earlier only if the handler flushes or the body exceeds the limit.
//
// Writes succeed even if the client is gone. Otherwise the handler would stop half-way.
type recorder struct {
	response
	client       http.ResponseWriter
	limit        int
	live, frozen http.Header // the handler's current header, and a copy made at WriteHeader
	headerSent   bool
	bodySent     int // the number of bytes of body that have been sent
}

func newRecorder(client http.ResponseWriter, limit int) *recorder {
	return &recorder{client: client, limit: limit, live: client.Header().Clone()}
}

func (r *recorder) Header() http.Header { return r.live }

// WriteHeader drops informational responses, which are only hints.
func (r *recorder) WriteHeader(status int) {
	if status < 100 || status > 999 {
		panic(fmt.Sprintf("invalid WriteHeader code %v", status)) // as net/http would, but before the status is stored
	}
	if r.status == 0 && status >= http.StatusOK {
		r.status, r.header, r.frozen = status, editsBetween(r.client.Header(), r.live), r.live.Clone()
	}
}

func (r *recorder) Write(data []byte) (int, error) {
	r.WriteHeader(http.StatusOK)
	if len(r.body)+len(data) <= r.limit {
		r.body = append(r.body, data...)
		return len(data), nil
	}
	// Hold back the last byte. With a Content-Length, it would complete the response before it is saved.
	last := len(data) - 1
	r.send()
	_, _ = r.client.Write(data[:last])
	r.tooLarge, r.body, r.bodySent = true, append(r.body[:0], data[last]), 0
	return len(data), nil
}

// Flush implements [http.Flusher].
func (r *recorder) Flush() {
	r.WriteHeader(http.StatusOK)
	if _, typed := r.frozen["Content-Type"]; !typed && !r.headerSent && len(r.body) == 0 {
		r.header = append(r.header, "Content-Type") // the server has no body to guess it from, so a replay must not guess either
	}
	r.send()
	_ = http.NewResponseController(r.client).Flush()
}

// Hijack keeps [http.ResponseController] from reaching the connection, whose bytes could not be replayed.
func (*recorder) Hijack() (net.Conn, *bufio.ReadWriter, error) { return nil, nil, http.ErrNotSupported }

// Unwrap lets [http.ResponseController] set deadlines.
func (r *recorder) Unwrap() http.ResponseWriter { return r.client }

func (r *recorder) send() {
	if !r.headerSent {
		r.headerSent = true
		r.header.applyTo(r.client.Header())
		r.trailer.announceIn(r.client.Header())
		r.client.WriteHeader(r.status)
	}
	if unsent := r.body[r.bodySent:]; len(unsent) > 0 {
		_, _ = r.client.Write(unsent)
		r.bodySent = len(r.body)
	}
}

// finish returns the response of a handler that has returned.
func (r *recorder) finish() response {
	r.WriteHeader(http.StatusOK)
	r.trailer = editsBetween(r.frozen, r.live)
	return r.response
}

// deliver sends the rest of a finished response.
func (r *recorder) deliver() {
	r.send()
	r.trailer.applyTo(r.client.Header())
}
