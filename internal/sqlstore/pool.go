package sqlstore

import (
	"slices"
	"sync"
	"sync/atomic"
)

// A sessionPool has a Locker's connections for companion locks. Most locks share the multiplexed one.
// A claim has a dedicated one in row mode, and to block behind a client that has no entry.
type sessionPool struct {
	driver   *Driver
	blocking atomic.Bool // one claim at a time may block

	mu          sync.Mutex // guards the fields below
	multiplexed *session
	idle        []*session
	borrowed    int
}

// open returns the multiplexed session if it is ready now, and otherwise nil.
func (p *sessionPool) open() *session {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.multiplexed == nil {
		return nil
	} else if connected, usable := p.multiplexed.state(); !connected || !usable {
		return nil
	}
	return p.multiplexed
}

// get returns a dedicated session if one is wanted and there is room, which there always is in row mode. It must then be put back.
func (p *sessionPool) get(wantsDedicated bool) (_ *session, dedicated bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	d := p.driver
	unusable := func(s *session) bool { _, usable := s.state(); return !usable }
	if !d.settings.Rows && (!wantsDedicated || p.borrowed >= d.settings.MaxConns-1) {
		if p.multiplexed == nil || unusable(p.multiplexed) {
			p.multiplexed = d.newSession(true)
		}
		return p.multiplexed, false
	}
	p.borrowed++
	p.idle = slices.DeleteFunc(p.idle, unusable)
	if len(p.idle) == 0 {
		return d.newSession(false), true
	}
	last := p.idle[len(p.idle)-1]
	p.idle = p.idle[:len(p.idle)-1]
	return last, true
}

func (p *sessionPool) put(s *session) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle, p.borrowed = append(p.idle, s), p.borrowed-1
}
