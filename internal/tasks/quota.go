package tasks

import (
	"container/list"
	"sync"

	"github.com/distlock/distlock/driver"
)

// A Quota limits how much of a scarce resource, such as connections, a Locker uses.
// It gives out room in the order in which it was asked for. Set Limit before the first Enter.
type Quota struct {
	Limit int

	mu      sync.Mutex
	used    int
	waiting list.List // of *Ticket
}

// A Ticket records one claim's share of a Quota, or its wait for one. The Quota's mutex guards it.
type Ticket struct {
	size     int
	admitted bool
	queued   *list.Element
	listener driver.Listener
}

// Enter reports whether t has its room. If not, and wait is set, listener is woken when it has.
func (q *Quota) Enter(t *Ticket, size int, wait bool, listener driver.Listener) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	t.size = size
	switch {
	case t.admitted:
	case q.waiting.Len() == 0 && q.used+size <= q.Limit:
		q.used, t.admitted = q.used+size, true
	case wait && t.queued == nil:
		t.listener, t.queued = listener, q.waiting.PushBack(t)
	}
	return t.admitted
}

// Leave gives up t's room, or its wait for it.
func (q *Quota) Leave(t *Ticket) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if t.queued != nil {
		q.waiting.Remove(t.queued)
	} else if t.admitted {
		q.used -= t.size
	}
	*t = Ticket{}
	for q.waiting.Len() > 0 {
		next := q.waiting.Front().Value.(*Ticket)
		if q.used+next.size > q.Limit {
			return
		}
		q.waiting.Remove(next.queued)
		q.used, next.admitted, next.queued = q.used+next.size, true, nil
		next.listener.Wake()
	}
}
