package distlock

import (
	"cmp"
	"container/list"
	"context"
	"sync"
)

// A priority says which of the requests that wait at a gate goes first.
type priority uint8

const (
	releasing priority = iota
	newAttempt
)

// defaultInFlight is how many requests may be in flight before a new attempt must wait. A release
// waits at twice as many.
const defaultInFlight = 256

// A gate bounds a Locker's requests in flight, so that its own waiters cannot cost it a
// lease. Renewals do not pass through the gate, so they go first, and never find a long queue
// ahead of them in the driver or the store. Releases go next, and new attempts last.
type gate struct {
	mu       sync.Mutex // guards the fields below
	inFlight int
	limits   [newAttempt + 1]int       // by priority
	waiting  [newAttempt + 1]list.List // of chan struct{}, closed when the request may go
}

// enter returns nil once the request may be sent, and the caller must then call leave.
func (g *gate) enter(ctx context.Context, l *Locker, p priority) error {
	limit := defaultInFlight
	if store := l.conn.Current(); store != nil {
		limit = cmp.Or(store.MaxInFlight, limit)
	}
	g.mu.Lock()
	g.limits = [...]int{releasing: 2 * limit, newAttempt: limit}
	if g.inFlight < g.limits[p] {
		g.inFlight++
		g.mu.Unlock()
		return nil
	}
	admitted := make(chan struct{})
	place := g.waiting[p].PushBack(admitted)
	g.mu.Unlock()

	var closing <-chan struct{}
	if p == newAttempt {
		closing = l.accepting.Done()
	}
	select {
	case <-admitted:
		return nil
	case <-ctx.Done():
	case <-closing:
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	select {
	case <-admitted:
		g.leaveLocked()
	default:
		g.waiting[p].Remove(place)
	}
	return cmp.Or(ctx.Err(), ErrClosed)
}

func (g *gate) leave() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.leaveLocked()
}

func (g *gate) leaveLocked() {
	g.inFlight--
	for p := range g.waiting {
		if next := g.waiting[p].Front(); next != nil && g.inFlight < g.limits[p] {
			g.inFlight++
			close(g.waiting[p].Remove(next).(chan struct{}))
		}
	}
}
