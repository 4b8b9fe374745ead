package grace

import (
	"sync"
	"time"
)

// Peers joins the Guards of a quorum's servers. They get their markers together,
// so a server that looks new beside an older one has been emptied. A nil Peers knows nothing.
type Peers struct {
	mu      sync.Mutex // guards the fields below
	oldest  time.Time
	longest int64
}

func (p *Peers) report(began time.Time, longest int64) {
	if p == nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.oldest.IsZero() || !began.After(p.oldest) {
		p.oldest, p.longest = began, longest
	}
}

// olderThan reports whether a peer had its marker well before that time, and the longest TTL in use there.
func (p *Peers) olderThan(began time.Time) (longest int64, older bool) {
	if p == nil {
		return 0, false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.longest, !p.oldest.IsZero() && began.Sub(p.oldest) > objectionWindow
}
