package pglock

import (
	"context"
	"strconv"
	"time"

	"github.com/distlock/distlock/driver"
)

// ownSession is a claim's use of a session that serves nobody else.
type ownSession struct {
	session *session
	attempt *exchange // the latest, answered or not
	blocks  bool      // attempt waits in the server's queue
	dirty   bool      // the session may have a lock or a transaction
	release *exchange
}

func (c *claim) tryOwn(ctx context.Context, queue bool) (driver.Status, error) {
	own := &c.own
	if own.session == nil {
		own.session = c.store.borrow()
	}
	if err := wait(ctx, own.session.ready); err != nil {
		return driver.Status{}, err
	}
	if own.attempt == nil {
		c.sendAttempt(!c.store.rowLocks)
	}
	if own.blocks && !isClosed(own.attempt.done) {
		return driver.Status{}, nil
	}
	if err := own.session.receive(ctx, own.attempt); err != nil {
		own.session.stalled()
		return driver.Status{}, err
	}

	answer := own.attempt
	ceiling, tokens := own.session.ceiling, answer.numbers
	if c.store.rowLocks && own.session.pooled && len(tokens) > 0 {
		ceiling, tokens = tokens[0], tokens[1:]
	}
	switch state := sqlState(answer.err); {
	case answer.err == nil && len(tokens) > 0 && tokens[0] > ceiling:
		c.store.discardParked() // a new session reserves more
		return driver.Status{}, c.discardOwn(errRangeUsedUp)
	case answer.err == nil && len(tokens) > 0:
		return c.confirm(ctx, answer, tokens[0])
	case answer.err != nil && state != lockTimedOut && state != deadlockDetected && state != cancelled:
		return driver.Status{}, c.discardOwn(answer.err)
	case queue:
		c.sendAttempt(true)
	default:
		own.attempt = nil
	}
	return driver.Status{}, nil
}

// sendAttempt starts from a clean session, since a wait that timed out may still have taken the lock.
func (c *claim) sendAttempt(blocks bool) {
	own := &c.own
	var statements []statement
	switch {
	case c.store.rowLocks:
		if own.dirty {
			statements = append(statements, rollback)
		}
		statements = append(append(statements, begin), own.session.preamble...)
		if blocks {
			statements = append(statements, awaitKeyForRow, insertRow, awaitRow)
		} else {
			statements = append(statements, insertRow, takeRow)
		}
	case own.dirty:
		statements = own.session.guarded(unlockAll, awaitKey, drawToken)
	default:
		statements = own.session.guarded(awaitKey, drawToken)
	}
	var answered func(*exchange)
	if blocks {
		answered = func(*exchange) { c.listener.Wake() }
	}
	own.blocks, own.dirty = blocks, true
	own.attempt = own.session.send(statements, answered, strconv.AppendInt(nil, c.key, 10))
	if blocks {
		own.session.listen()
	}
}

// confirm turns a grant into a hold. The server's idle timer started at some
// time since the request was sent, so an old one needs a new proof.
func (c *claim) confirm(ctx context.Context, grant *exchange, token int64) (driver.Status, error) {
	on, proof := c.own.session, grant
	if time.Since(grant.sent) > c.store.config.TTL/3 {
		proof = on.ping()
		if err := on.receive(ctx, proof); err != nil {
			on.stalled()
			return driver.Status{}, err
		}
	}
	if proof.err != nil {
		return driver.Status{}, c.discardOwn(proof.err)
	}
	status, err := c.hold(on, token, proof.sent)
	if err != nil {
		return status, c.discardOwn(err)
	}
	return status, nil
}

// discardOwn closes the claim's session, which frees whatever it has, and returns cause.
func (c *claim) discardOwn(cause error) error {
	c.own.session.close(cause)
	c.own = ownSession{}
	return cause
}

func (c *claim) releaseOwn(ctx context.Context) error {
	own := &c.own
	if own.release == nil && own.dirty {
		queued := own.blocks && own.attempt != nil && !isClosed(own.attempt.done)
		if c.store.rowLocks {
			own.release = own.session.send([]statement{rollback}, nil)
		} else {
			own.release = own.session.send(own.session.guarded(unlockAll), nil)
		}
		if queued {
			// The server does not notice a closed socket while it waits. A request
			// to cancel may land late, so the session is not used again.
			defer own.session.close(errClosed)
			if own.session.conn.CancelRequest(ctx) != nil {
				return driver.ErrLost
			}
			return own.session.receive(ctx, own.release)
		}
	}
	if own.release != nil {
		if err := own.session.receive(ctx, own.release); err != nil {
			own.session.stalled()
			return err
		}
		if own.release.err != nil {
			_ = c.discardOwn(own.release.err)
			return driver.ErrLost
		}
	}
	c.store.park(own.session)
	*own = ownSession{}
	return nil
}
