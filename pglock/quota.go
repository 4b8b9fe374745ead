package pglock

import (
	"container/list"
	"sync"

	"github.com/distlock/distlock/driver"
)

// A quota gives out a limited number of places, in the order in which they were asked for.
type quota struct {
	mu      sync.Mutex
	free    int
	waiting list.List // of *ticket
}

// A ticket is one claim's standing with one quota, whose mutex guards it.
type ticket struct {
	admitted bool
	queued   *list.Element
	listener driver.Listener
}

// enter reports whether t has a place. If not, and wait is set, listener is woken when it has.
func (q *quota) enter(t *ticket, wait bool, listener driver.Listener) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case t.admitted:
	case q.free > 0:
		q.free--
		t.admitted = true
	case wait && t.queued == nil:
		t.listener, t.queued = listener, q.waiting.PushBack(t)
	}
	return t.admitted
}

// leave gives up t's place, or its wait for one.
func (q *quota) leave(t *ticket) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case t.queued != nil:
		q.waiting.Remove(t.queued)
	case !t.admitted:
	case q.waiting.Len() == 0:
		q.free++
	default:
		next := q.waiting.Remove(q.waiting.Front()).(*ticket)
		next.admitted, next.queued = true, nil
		next.listener.Wake()
	}
	*t = ticket{}
}
