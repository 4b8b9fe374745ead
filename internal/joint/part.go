package joint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/tasks"
)

var errNotHeld = fmt.Errorf("%w: the hold ended before its token was settled", driver.ErrUnavailable)

// A part is what a claim has in one store. Its requests can outlive the claim's calls, so they take turns.
type part struct {
	whole  *claim
	member *Member

	// turn is held while a request runs, and guards stored and status.
	turn   tasks.Mutex
	stored driver.Claim // nil before the first try, and after a release
	status driver.Status

	// withdrawn means that stored must be released, and must not be counted or tried again.
	withdrawn      atomic.Bool
	releasingLater atomic.Bool
	// holding is status.Held, for those who do not have the turn.
	holding atomic.Bool
	// confirmed is stored, while that holds and its store has been raised. Only such a part is renewed.
	confirmed atomic.Pointer[driver.Claim]
}

// Wake implements [driver.Listener].
func (p *part) Wake() {
	select {
	case p.whole.woken <- struct{}{}:
	default:
	}
	p.whole.request.Listener.Wake()
}

// Lost implements [driver.Listener]. A quorum may do without this part, which its next renewal shows.
func (p *part) Lost() {
	if p.whole.driver.spare == 0 {
		p.whole.restart.Store(true)
		p.whole.request.Listener.Lost()
	}
	p.Wake()
}

// takeTurn takes a free turn even if ctx has ended, so that the member's driver still hears of a release.
func (p *part) takeTurn(ctx context.Context) error {
	if p.turn.TryLock() {
		return nil
	}
	return p.turn.Lock(ctx)
}

func (p *part) try(ctx context.Context, wait bool) (driver.Status, error) {
	store, err := p.member.Conn.Get(ctx)
	if err != nil {
		return driver.Status{}, err
	}
	if err := p.takeTurn(ctx); err != nil {
		return driver.Status{}, err
	}
	defer p.turn.Unlock()
	_, err = p.releaseInTurn(ctx)
	// The claim's end is checked last, because nothing would release what is made after it.
	if err := cmp.Or(err, p.whole.live.Err()); err != nil {
		return driver.Status{}, err
	}
	if p.stored == nil {
		request := p.whole.request
		request.ID, request.Listener = format.NewClaimID(), p
		stored, err := store.Driver.NewClaim(request)
		if err != nil {
			return driver.Status{}, err
		}
		p.stored = stored
	}
	status, err := p.stored.Try(ctx, wait)
	if err == nil {
		p.status = status
		had := p.holding.Swap(status.Held)
		if status.Held && !had && p.whole.waiting.Load() {
			p.Wake() // the claim's Try did not wait for this answer
		}
	}
	return status, err
}

// renew extends a hold whose claim is still waiting for another store.
func (p *part) renew(ctx context.Context) error {
	store := p.member.Conn.Current()
	if store.TTL == 0 {
		return nil
	}
	if err := p.takeTurn(ctx); err != nil {
		return err
	}
	defer p.turn.Unlock()
	renewed := store.Driver.Renew(ctx, []driver.Claim{p.stored})[0]
	if renewed.Err == nil {
		p.status.Expires = renewed.Expires
	} else if !errors.Is(renewed.Err, driver.ErrLost) {
		return failure.AsOutage(renewed.Err) // to a driver, any other error means "don't know"
	}
	return renewed.Err
}

// confirm raises the part's store to the claim's sequence, and returns when its hold expires.
func (p *part) confirm(ctx context.Context, sequence int64) (time.Time, error) {
	if err := p.takeTurn(ctx); err != nil {
		return time.Time{}, err
	}
	defer p.turn.Unlock()
	stored := p.stored
	if !p.status.Held || p.withdrawn.Load() {
		return time.Time{}, errNotHeld
	}
	if !p.whole.request.Shared && p.status.Sequence != sequence {
		if err := p.member.Conn.Current().Tokens.RaiseName(ctx, stored, sequence); err != nil {
			return time.Time{}, err
		}
		p.status.Sequence = sequence
	}
	p.confirmed.Store(&stored)
	return p.status.Expires, nil
}

// release releases a part that is withdrawn, and reports whether it held until then.
func (p *part) release(ctx context.Context) (lasted bool, err error) {
	if err := p.takeTurn(ctx); err != nil {
		return false, err
	}
	defer p.turn.Unlock()
	return p.releaseInTurn(ctx)
}

func (p *part) releaseInTurn(ctx context.Context) (lasted bool, err error) {
	if !p.withdrawn.Swap(false) || p.stored == nil {
		return false, nil
	}
	p.confirmed.Store(nil)
	p.holding.Store(false)
	if err = p.stored.Release(ctx); err != nil && !errors.Is(err, driver.ErrLost) {
		p.withdrawn.Store(true)
		return false, err
	}
	lasted = err == nil && p.status.Held
	p.stored, p.status = nil, driver.Status{}
	return lasted, nil
}
