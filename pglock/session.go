package pglock

import (
	"context"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
)

// A session is one connection, and so the lease of the locks that it holds.
//
// pgx closes a connection when a query's context ends, which would drop those
// locks, and reads only during a query, so it would not hear of their loss. So
// callers write their own requests here, and one goroutine reads all the time.
type session struct {
	store *store

	// These are set before ready is closed.
	ready    chan struct{}
	conn     *pgconn.PgConn
	pooled   bool
	preamble []statement // goes before each request that takes locks
	ceiling  int64
	prepared bool // the statements that have names

	mu      sync.Mutex
	err     error
	pending []*exchange
	holders map[*claim]struct{}
	buffer  []byte
}

// An exchange is one request and its reply.
type exchange struct {
	sent time.Time
	// answered, if set, runs just after done is closed.
	answered func(*exchange)

	done    chan struct{}
	numbers []int64
	err     error
}

func (s *store) newSession() *session {
	started := &session{store: s, ready: make(chan struct{}), holders: map[*claim]struct{}{}}
	if !s.tasks.Go(started.run) {
		started.err = errClosed
		close(started.ready)
	}
	return started
}

func (s *session) run() {
	conn, err := s.connect()
	s.mu.Lock()
	if err == nil {
		s.conn = conn
		s.setDeadline()
		if s.err != nil { // it was closed meanwhile
			_ = conn.Conn().Close()
		}
	}
	s.mu.Unlock()
	if err != nil {
		s.close(explain(err))
		close(s.ready)
		return
	}
	close(s.ready)
	s.close(s.read())
	for _, unanswered := range s.pending { // nothing is added after close
		unanswered.finish(s.err)
	}
}

// await returns nil once the session can be used.
func (s *session) await(ctx context.Context) error {
	if err := wait(ctx, s.ready); err != nil {
		return err
	}
	return s.failure()
}

func (s *session) failure() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

// send runs statements in one round trip, and skips the rest after one that
// fails. Each takes the arguments if it has any parameter.
func (s *session) send(statements []statement, answered func(*exchange), arguments ...[]byte) *exchange {
	e := &exchange{sent: time.Now(), answered: answered, done: make(chan struct{})}
	s.mu.Lock()
	if err := s.err; err != nil {
		s.mu.Unlock()
		e.finish(err)
		return e
	}
	if s.pending = append(s.pending, e); len(s.pending) == 1 {
		s.setDeadline()
	}
	s.buffer = s.buffer[:0]
	for _, st := range statements {
		bind := pgproto3.Bind{PreparedStatement: st.name}
		if !s.prepared || st.name == "" {
			bind.PreparedStatement = ""
			s.encode(&pgproto3.Parse{Query: st.sql})
		}
		if strings.Contains(st.sql, "$1") {
			bind.Parameters = arguments
		}
		s.encode(&bind)
		s.encode(&pgproto3.Execute{})
	}
	if s.store.rowLocks {
		s.encode(&pgproto3.Close{ObjectType: 'P'}) // or the transaction would keep the last statement's snapshot
	}
	s.encode(&pgproto3.Sync{})
	_, err := s.conn.Conn().Write(s.buffer)
	s.mu.Unlock()
	if err != nil {
		s.close(explain(err))
	}
	return e
}

func (s *session) encode(message pgproto3.FrontendMessage) {
	s.buffer, _ = message.Encode(s.buffer) // fails only for gigabytes
}

func (s *session) read() error {
	var (
		frontend = pgproto3.NewFrontend(s.conn.Conn(), nil)
		numbers  []int64
		refusal  error
	)
	for {
		message, err := frontend.Receive()
		if err != nil {
			return explain(err)
		}
		switch message := message.(type) {
		case *pgproto3.DataRow:
			for _, value := range message.Values {
				if number, err := strconv.ParseInt(string(value), 10, 64); err == nil { // or it is void
					numbers = append(numbers, number)
				}
			}
		case *pgproto3.ErrorResponse:
			refusal = explain(pgconn.ErrorResponseToPgError(message))
			if strings.HasPrefix(sqlState(refusal), "57P") {
				return refusal // the server is ending the session
			}
		case *pgproto3.ReadyForQuery:
			answered := s.takePending()
			if answered == nil {
				return errClosed
			}
			answered.numbers = numbers
			answered.finish(refusal)
			numbers, refusal = nil, nil
		}
	}
}

func (s *session) takePending() *exchange {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.pending) == 0 {
		return nil
	}
	first := s.pending[0]
	s.pending = append(s.pending[:0], s.pending[1:]...)
	s.setDeadline()
	return first
}

func (e *exchange) finish(err error) {
	e.err = err
	close(e.done)
	if e.answered != nil {
		e.answered(e)
	}
}

// setDeadline ends a busy session once it has been silent for longer than any
// wait or lease lasts, and an idle one before the server does so with a log line.
func (s *session) setDeadline() {
	config := &s.store.config
	limit := config.TTL * 3 / 4
	if len(s.pending) > 0 || len(s.holders) > 0 {
		limit = config.TTL + config.Timeout
	}
	_ = s.conn.Conn().SetDeadline(time.Now().Add(limit)) // read meets the same failure
}

// addHolder makes the session tell c when it ends.
func (s *session) addHolder(c *claim) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.holders[c] = struct{}{}; len(s.holders) == 1 && s.err == nil {
		s.setDeadline()
	}
	return s.err
}

func (s *session) removeHolder(c *claim) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.holders, c)
}

// stalled reports whether a request is overdue. It closes such a session unless it has holders.
func (s *session) stalled() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	overdue := len(s.pending) > 0 && time.Since(s.pending[0].sent) >= s.store.config.Timeout
	if overdue && len(s.holders) == 0 {
		s.closeLocked(errClosed)
	}
	return overdue
}

// close tells the holders first, and then lets the server free their locks.
func (s *session) close(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closeLocked(cause)
}

func (s *session) closeLocked(cause error) {
	if s.err != nil {
		return
	}
	s.err = cause
	for c := range s.holders {
		c.listener.Lost()
	}
	if s.conn != nil {
		_ = s.conn.Conn().Close()
	}
}

// wait prefers done to ctx.
func wait(ctx context.Context, done <-chan struct{}) error {
	if isClosed(done) {
		return nil
	}
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func isClosed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}
