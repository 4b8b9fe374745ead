package sqlstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/leases"
	"github.com/distlock/distlock/internal/turn"
)

const (
	// scriptLimit is the most requests in one message. MySQL may accept no more than 64 KiB.
	scriptLimit = 64
	// watchDelay is how long a session is idle before it watches its connection. Interrupting that is slow.
	watchDelay = 2 * time.Millisecond
)

var errClosed = fmt.Errorf("%w: the connection is closed", driver.ErrUnavailable)

// A Conn is a connection that the server ends when it has been silent for a TTL, and no sooner.
type Conn interface {
	// Exchange makes one round trip. An error means that the connection is of no further use.
	Exchange(ctx context.Context, message Message) (Answer, error)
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
}

// A Message is carried out in the order of its fields. If it is empty, it shows that the connection still stands.
type Message struct {
	// Releases may have locks that are not held. In row mode a release also follows an attempt that found the lock busy.
	Releases []Lock
	Attempts []Attempt
	// Edits is nil unless [Server.EditsWithCompanions] has allowed it.
	Edits *WholeEdits
}

// An Answer says what became of a message.
type Answer struct {
	// Taken has the result of each attempt. It is empty if all have failed.
	Taken []bool
	// Latest is the database's latest sequence, read after the locks were taken.
	Latest int64
	// Edited and EditErr are the results of [Server.EditWhole].
	Edited  leases.Reply
	EditErr error
	// Refusal has stopped the message halfway and undone its edits. The connection still has its other locks.
	Refusal error
}

// A request takes a lock, undoes an earlier request, or carries edits.
// With none of these, it shows that the connection still stands.
type request struct {
	Attempt
	undoes  *request
	edits   *WholeEdits
	session *session

	done   chan struct{} // the fields below are set before it is closed
	sent   time.Time
	taken  bool
	answer *Answer // to its message
	err    error
}

// await returns an answer that has come, even if ctx or the connection has ended since.
func (r *request) await(ctx context.Context) error {
	r.session.flush()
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
		cancel()
		if err == nil {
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
	defer s.flush()
	return s.stage(r)
}

// stage lets a request wait for the next flush, so that it can share a message with an edit.
func (s *session) stage(r *request) *request {
	r.session, r.done = s, make(chan struct{})
	s.mu.Lock()
	defer s.mu.Unlock()
	s.queue = append(s.queue, r)
	return r
}

func (s *session) flush() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.interrupt != nil && len(s.queue) > 0 {
		s.interrupt()
	}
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
		select {
		case <-idle.Done():
		case <-time.After(watchDelay):
			err = conn.Watch(idle)
		}
		if err == nil && errors.Is(idle.Err(), context.DeadlineExceeded) && len(s.locks) == 0 {
			return errClosed
		}
	}
	for len(queue) > 0 && err == nil {
		queue, err = s.send(conn, queue)
	}
	return failure.Join(err, s.life.Err())
}

// send makes one round trip, and returns the requests that are left.
// A message has one request for a lock at most, and ends after a request with edits.
func (s *session) send(conn Conn, queue []*request) ([]*request, error) {
	var (
		message       Message
		takes, others []*request
		keys          = map[string]bool{}
	)
	for ; len(queue) > 0 && !keys[queue[0].Key] && len(keys) < scriptLimit && message.Edits == nil; queue = queue[1:] {
		r := queue[0]
		held := s.locks[r.Key]
		r.sent = time.Now()
		switch {
		case r.Key == "":
			others, message.Edits = append(others, r), r.edits
			continue
		case r.undoes != nil && (s.driver.settings.Rows || r.undoes.taken && held.holders == 1):
			others, message.Releases = append(others, r), append(message.Releases, r.Lock)
		case r.undoes != nil, held.holders > 0 && !turn.Shares(held.mode, r.Mode):
			s.finish(r)
			continue
		default:
			r.Joins = held.holders > 0
			takes, message.Attempts = append(takes, r), append(message.Attempts, r.Attempt)
		}
		keys[r.Key] = true
	}
	if len(takes)+len(others) == 0 {
		return queue, nil
	}
	answer, err := s.exchange(conn, message)
	if err != nil {
		return nil, err
	}
	for i, r := range takes {
		r.taken, r.err = i < len(answer.Taken) && answer.Taken[i], answer.Refusal
	}
	for _, r := range append(takes, others...) {
		r.answer = &answer
		s.finish(r)
	}
	return queue, nil
}

// exchange makes sure that a refusal leaves none of the locks that the message has asked for.
func (s *session) exchange(conn Conn, message Message) (Answer, error) {
	config := &s.driver.config
	timeout := config.Timeout
	if len(s.locks) > len(message.Releases) { // their holders can outlast a longer silence
		timeout = max(timeout, config.TTL)
	}
	s.mu.Lock()
	s.busySince = time.Now()
	s.mu.Unlock()
	ctx, cancel := context.WithTimeout(s.life, timeout)
	defer cancel()
	answer, err := conn.Exchange(ctx, message)
	if answer.Refusal == nil {
		return answer, err
	}
	undo := Message{Releases: message.Releases}
	for _, a := range message.Attempts {
		if !a.Joins {
			undo.Releases = append(undo.Releases, a.Lock)
		}
	}
	undone, err := conn.Exchange(ctx, undo)
	if err = cmp.Or(err, undone.Refusal); err != nil || message.Edits == nil {
		return answer, err
	}
	return s.exchange(conn, Message{Attempts: message.Attempts}) // the edits may be to blame
}

func (s *session) finish(r *request) {
	holders := s.locks[r.Key].holders
	switch {
	case r.taken:
		s.locks[r.Key] = sharedLock{r.Mode, holders + 1}
	case r.undoes == nil || !r.undoes.taken:
	case holders > 1:
		s.locks[r.Key] = sharedLock{r.Mode, holders - 1}
	default:
		delete(s.locks, r.Key)
	}
	close(r.done)
}
