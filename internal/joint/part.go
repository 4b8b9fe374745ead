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
)

var errNotHeld = fmt.Errorf("%w: the hold ended before its token was settled", driver.ErrUnavailable)

// A part is what a claim has in one store. Its requests can outlive the claim's calls, so they take turns.
type part struct {
	whole  *claim
	member *Member

	// turn is full while a request runs, and guards stored and status.
	turn   chan struct{}
	stored driver.Claim // nil before the first try, and after a release
	status driver.Status

	// withdrawn means that stored must be released, and must not be counted or tried again.
	withdrawn      atomic.Bool
	releasingLater atomic.Bool
	// confirmed is stored, while that holds and its store has been raised. Only such a part is renewed.
	confirmed atomic.Pointer[driver.Claim]
}

// Wake implements [driver.Listener].
func (p *part) Wake() { p.whole.request.Listener.Wake() }

// Lost implements [driver.Listener]. A quorum may do without this part, which its next renewal shows.
func (p *part) Lost() {
	if p.whole.driver.isMove() {
		p.whole.restart.Store(true)
		p.whole.request.Listener.Lost()
	}
	p.Wake()
}

func (p *part) takeTurn(ctx context.Context) error {
	select {
	case p.turn <- struct{}{}:
		return nil
	default: // a free turn is taken even if ctx has ended
	}
	select {
	case p.turn <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (p *part) endTurn() { <-p.turn }

func (p *part) try(ctx context.Context, wait bool) (driver.Status, error) {
	store, err := p.member.Conn.Get(ctx)
	if err != nil {
		return driver.Status{}, err
	}
	if err := p.takeTurn(ctx); err != nil {
		return driver.Status{}, err
	}
	defer p.endTurn()
	// The claim's end is checked last, because nothing would release what is made after it.
	if _, err := p.releaseInTurn(ctx); cmp.Or(err, p.whole.live.Err()) != nil {
		return driver.Status{}, cmp.Or(err, context.Canceled)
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
	defer p.endTurn()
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
	defer p.endTurn()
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
	defer p.endTurn()
	return p.releaseInTurn(ctx)
}

func (p *part) releaseInTurn(ctx context.Context) (lasted bool, err error) {
	if !p.withdrawn.Swap(false) || p.stored == nil {
		return false, nil
	}
	p.confirmed.Store(nil)
	if err = p.stored.Release(ctx); err != nil && !errors.Is(err, driver.ErrLost) {
		p.withdrawn.Store(true)
		return false, err
	}
	lasted = err == nil && p.status.Held
	p.stored, p.status = nil, driver.Status{}
	return lasted, nil
}
