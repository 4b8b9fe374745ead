package sqlstore

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/failure"
)

// scriptLimit is the size at which a message is full. MySQL may accept no more than 64 KiB.
const scriptLimit = 32 << 10

var errClosed = fmt.Errorf("%w: the connection is closed", driver.ErrUnavailable)

// A Conn is a connection that the server ends when it has been silent for a TTL, and no sooner.
type Conn interface {
	// Query returns the numbers that the statements yield, up to the first that fails. harmless
	// reports that this statement has taken no lock, and that the connection keeps the others.
	Query(ctx context.Context, script string) (numbers []int64, harmless bool, err error)
	// Watch returns nil when ctx ends, or the cause if the connection ends first.
	Watch(ctx context.Context) error
	Close()
}

// A Lock is a companion lock.
type Lock struct {
	Key string
	driver.Mode
}

// An Attempt asks for a companion lock.
type Attempt struct {
	Lock
	// Joins reports that the connection has this shared lock already, and must not take it twice.
	Joins bool
	// Wait, unless it is 0, is how long the statement may block.
	Wait time.Duration
	// Record, if set, limits the attempt to a record that has no entries, or whose first starts with Match.
	Record, Match string
}

// A request takes a lock, or undoes an earlier request. With neither, it shows that the connection still stands.
type request struct {
	Attempt
	undoes  *request
	session *session

	done chan struct{} // the fields below are set before it is closed
	sent time.Time
	// latest is as in [Server.Take].
	latest int64
	err    error
}

func (r *request) taken() bool { return r.err == nil && r.latest >= 0 }

// await returns an answer that has come, even if ctx or the connection has ended since.
func (r *request) await(ctx context.Context) error {
	select {
	case <-r.done:
	case <-r.session.life.Done():
	case <-ctx.Done():
	}
	select {
	case <-r.done:
		return r.err
	default:
		return failure.Join(ctx.Err(), r.session.err())
	}
}

// limit returns the earlier of expires and the time until which the answer vouches for the connection.
func (r *request) limit(expires time.Time) time.Time {
	if own := r.sent.Add(r.session.driver.config.TTL); own.Before(expires) {
		return own
	}
	return expires
}

// A session owns a Conn. The client libraries close a connection when a query's context ends, which
// would drop its locks. So one goroutine runs every query, and callers only wait for it.
type session struct {
	driver *Driver
	life   context.Context // its cause is why the connection has ended
	end    context.CancelCauseFunc

	// locks belongs to the goroutine. The servers grant a connection any lock that it has, so this keeps its claims apart.
	locks map[string]sharedLock

	mu        sync.Mutex // guards the fields below
	queue     []*request
	interrupt context.CancelFunc // ends the Watch; nil until there is a connection
	busySince time.Time          // zero unless a message is in flight
}

type sharedLock struct {
	mode    driver.Mode
	holders int
}

// newSession returns at once, and connects in the background.
func (d *Driver) newSession(multiplexed bool) *session {
	s := &session{driver: d, locks: map[string]sharedLock{}}
	s.life, s.end = context.WithCancelCause(d.life)
	d.tasks.Go(func() {
		ctx, cancel := context.WithTimeout(s.life, max(d.config.Timeout, 3*time.Second))
		conn, err := d.Server.Connect(ctx, multiplexed)
		if cancel(); err == nil {
			defer conn.Close()
		}
		for err == nil {
			err = s.serve(conn)
		}
		if failure.IsContextError(err) {
			err = failure.AsOutage(err)
		}
		s.end(err)
	})
	return s
}

func (s *session) err() error {
	if s.driver.life.Err() != nil {
		return errClosed
	}
	return context.Cause(s.life)
}

// state reports whether the session has connected, and whether it should be given new locks.
func (s *session) state() (connected, usable bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	stalled := !s.busySince.IsZero() && time.Since(s.busySince) > s.driver.config.Timeout
	return s.interrupt != nil, s.life.Err() == nil && !stalled
}

func (s *session) submit(r *request) *request {
	r.session, r.done = s, make(chan struct{})
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.queue = append(s.queue, r); s.interrupt != nil {
		s.interrupt()
	}
	return r
}

// serve sends the waiting requests. If there are none, it watches for the end of the
// connection. It closes one that is unused before the server would, which logs that.
func (s *session) serve(conn Conn) (err error) {
	idle, cancel := context.WithTimeout(s.life, s.driver.config.TTL*3/4)
	defer cancel()
	s.mu.Lock()
	queue := s.queue
	s.queue, s.interrupt, s.busySince = nil, cancel, time.Time{}
	s.mu.Unlock()
	if len(queue) == 0 {
		if err = conn.Watch(idle); err == nil && errors.Is(idle.Err(), context.DeadlineExceeded) && len(s.locks) == 0 {
			return errClosed
		}
	}
	for len(queue) > 0 && err == nil {
		queue, err = s.send(conn, queue)
	}
	return failure.Join(err, s.life.Err())
}

// send makes one round trip, and returns the requests that are left. A message has one request for a lock at most.
func (s *session) send(conn Conn, queue []*request) ([]*request, error) {
	var (
		script strings.Builder
		asked  []*request
		keys   = map[string]bool{}
		config = &s.driver.config
	)
	timeout, staying := config.Timeout, len(s.locks)
	for ; len(queue) > 0 && !keys[queue[0].Key] && script.Len() < scriptLimit; queue = queue[1:] {
		r := queue[0]
		statements := s.statements(r)
		if statements == "" {
			s.finish(r, -1)
			continue
		} else if r.undoes != nil {
			staying--
		}
		script.WriteString(statements)
		asked, keys[r.Key], r.sent = append(asked, r), r.Key != "", time.Now()
	}
	if len(asked) == 0 {
		return queue, nil
	} else if staying > 0 { // their holders can outlast a longer silence
		timeout = max(timeout, config.TTL)
	}
	s.mu.Lock()
	s.busySince = time.Now()
	s.mu.Unlock()
	ctx, cancel := context.WithTimeout(s.life, timeout)
	defer cancel()
	numbers, harmless, err := conn.Query(ctx, script.String())
	if harmless && len(numbers) < len(asked) && asked[len(numbers)].undoes == nil {
		asked[len(numbers)].err, numbers, err = err, append(numbers, -1), nil
	}
	if err != nil {
		return nil, err
	}
	for i, number := range numbers {
		s.finish(asked[i], number)
	}
	return append(asked[len(numbers):], queue...), nil
}

// statements returns "" if the request needs nothing from the server.
func (s *session) statements(r *request) string {
	d, held := s.driver, s.locks[r.Key]
	switch {
	case r.Key == "":
		return "SELECT 0;"
	case r.undoes != nil && (d.settings.Rows || r.undoes.taken() && held.holders == 1):
		return d.Server.Release(r.Lock)
	case r.undoes != nil, held.holders > 0 && (!r.Shared || held.mode != r.Mode):
		return ""
	}
	attempt := r.Attempt
	attempt.Joins = held.holders > 0
	return d.Server.Take(attempt)
}

func (s *session) finish(r *request, number int64) {
	holders := s.locks[r.Key].holders
	if r.latest = number; r.undoes == nil && r.Key != "" && r.taken() {
		s.locks[r.Key] = sharedLock{r.Mode, holders + 1}
	} else if r.undoes != nil && r.undoes.taken() {
		if s.locks[r.Key] = (sharedLock{r.Mode, holders - 1}); holders == 1 {
			delete(s.locks, r.Key)
		}
	}
	close(r.done)
}
