package mysqllock

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/quota"
)

// poll is how often a waiter looks if the server cannot wake it: when it is
// past the cap on connections, or plain SQL has locked the row.
const poll = 200 * time.Millisecond

// A claim first tries the shared session. It takes one of its own to wait in
// the server's queue, and in row mode from the start.
type claim struct {
	store    *store
	key      string // as SQL
	shownAs  string // empty for the lock of a result
	note     string
	listener driver.Listener

	ticket quota.Ticket
	seat   *seat
	alone  bool   // the seat's session serves nobody else
	round  *round // of the seat's latest step, until its outcome has been read
	queued bool   // that step blocks

	granted bool
	holdsOn atomic.Pointer[session]
}

func (c *claim) Try(ctx context.Context, wait bool) (driver.Status, error) {
	s := c.store
	if c.seat == nil && !s.rowLocks {
		c.sit(s.sharedSession(), false)
	} else if c.seat == nil {
		if err := c.sitAlone(wait); err != nil {
			return driver.Status{}, err
		}
	}
	if c.round == nil {
		c.submit(take)
	}
	mine := c.seat
	if c.queued && !c.round.finished() && !mine.on.stalled() {
		return driver.Status{}, nil
	}
	answer, err := c.outcome(ctx)
	if err != nil {
		return driver.Status{}, err
	}
	switch {
	case mine.on.failure() != nil:
		c.vacate()
		return driver.Status{}, mine.on.failure()
	case answer.err != nil:
		return driver.Status{}, answer.err
	case mine.taken && mine.rowLocked == s.rowLocks:
		return c.hold(answer)
	case mine.taken:
		return driver.Status{Recheck: poll}, nil
	case !c.alone:
		if c.vacate(); !wait {
			return driver.Status{}, nil
		}
		if err := c.sitAlone(wait); err != nil {
			return driver.Status{Recheck: poll}, err
		}
	}
	if wait {
		c.submit(queue)
	}
	return driver.Status{}, nil
}

func (c *claim) sit(on *session, alone bool) {
	c.seat, c.alone = &seat{claim: c, on: on, marker: "'" + claimMarker + strings.ToLower(rand.Text()) + "'"}, alone
}

func (c *claim) sitAlone(wait bool) error {
	s := c.store
	if !s.connections.Enter(&c.ticket, 1, wait, c.listener) {
		return fmt.Errorf("%w: all %d connections are in use; raise max_conns", driver.ErrCapacity, s.maxConns)
	}
	c.sit(s.borrow(), true)
	return nil
}

// vacate gives up a seat that has nothing, or whose session is over.
func (c *claim) vacate() {
	if c.alone {
		c.store.park(c.seat.on)
	}
	c.seat, c.round, c.queued = nil, nil, false
}

func (c *claim) submit(next action) {
	c.round, c.queued = c.seat.on.submit(step{c.seat, next}), next == queue
}

// outcome waits for the latest step. After an error that step is still under way.
func (c *claim) outcome(ctx context.Context) (*round, error) {
	answer := c.round
	if err := answer.await(ctx); err != nil {
		c.seat.on.stalled()
		return nil, err
	}
	c.round, c.queued = nil, false
	return answer, nil
}

func (c *claim) hold(answer *round) (driver.Status, error) {
	mine := c.seat
	if err := mine.on.addHolder(c); err != nil {
		c.vacate()
		return driver.Status{}, err
	}
	if !c.alone {
		c.store.connections.Leave(&c.ticket)
	}
	c.granted = true
	c.holdsOn.Store(mine.on)
	return driver.Status{Held: true, Sequence: mine.sequence, Expires: answer.confirmed.Add(c.store.config.TTL)}, nil
}

func (c *claim) Release(ctx context.Context) error {
	if on := c.holdsOn.Swap(nil); on != nil {
		on.removeHolder(c)
	}
	var err error
	if c.seat != nil {
		if err = c.emptySeat(ctx); err != nil && !errors.Is(err, driver.ErrLost) {
			return err
		}
		c.vacate()
	}
	c.store.connections.Leave(&c.ticket)
	c.store.tidySoon()
	if !c.granted {
		return nil
	}
	return err
}

// emptySeat returns ErrLost if the session ended first, and took everything with it.
func (c *claim) emptySeat(ctx context.Context) error {
	mine := c.seat
	if c.queued && !c.round.finished() {
		// A waiter takes up to a second to notice its closed socket, and counts
		// against max_connections meanwhile. So it is also told.
		mine.on.close(errClosed)
		_ = c.store.kill(ctx, mine.marker)
		return driver.ErrLost
	}
	for {
		if c.round != nil {
			if _, err := c.outcome(ctx); err != nil {
				return err
			}
		}
		if !mine.taken && !mine.marked {
			return nil
		}
		if mine.on.failure() != nil {
			return driver.ErrLost
		}
		c.submit(release)
	}
}

// Renew asks each session once: a lock lasts as long as its session does.
func (s *store) Renew(ctx context.Context, claims []driver.Claim) []driver.Renewal {
	sessions := make([]*session, len(claims))
	proofs := map[*session]*round{}
	for i, held := range claims {
		on := held.(*claim).holdsOn.Load()
		if sessions[i] = on; on != nil && proofs[on] == nil {
			proofs[on] = on.submit()
		}
	}
	renewals := make([]driver.Renewal, len(claims))
	for i, on := range sessions {
		if on == nil {
			renewals[i].Err = driver.ErrLost
		} else if err := proofs[on].await(ctx); on.failure() != nil {
			renewals[i].Err = driver.ErrLost
		} else if renewals[i].Err = err; err == nil {
			renewals[i].Expires = proofs[on].confirmed.Add(s.config.TTL)
		}
	}
	return renewals
}
