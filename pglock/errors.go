package pglock

import (
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/dialer"
)

var (
	errStandby = errors.New("this Postgres is a standby or read-only, so its locks would not exclude anyone on the primary: " +
		"give the primary's address, or list every host")
	errPooler = errors.New("advisory locks are unsafe behind a pooler in transaction mode, and this connection goes through a pooler: " +
		"use mode=row, connect to Postgres directly, or add pooler=session if the pooler is in session mode")
	errTransactionPooler = errors.New("pooler=session was given, but the pooler gives one server connection to several clients, " +
		"as in transaction mode: use mode=row, or connect to Postgres directly")
	errRangeUsedUp = fmt.Errorf("%w: the next range of tokens is not reserved yet", driver.ErrUnavailable)
	errSilent      = fmt.Errorf("%w: the connection has been silent for too long", driver.ErrUnavailable)
	errUnsettled   = fmt.Errorf("%w: a request on this connection has failed, and is being undone", driver.ErrUnavailable)
	errClosed      = fmt.Errorf("%w: the connection is closed", driver.ErrUnavailable)
)

// SQLSTATE codes.
const (
	lockTimedOut     = "55P03"
	deadlockDetected = "40P01"
	cancelled        = "57014"
	outOfMemory      = "53200"
	notPermitted     = "42501"
	noSuchTable      = "42P01"
	noSuchSchema     = "3F000"
	noSuchSetting    = "42704"
	protocolViolated = "08P01"
	divisionByZero   = "22012"
)

func refusalIn(err error) *pgconn.PgError {
	refusal, _ := errors.AsType[*pgconn.PgError](err)
	return refusal
}

func sqlState(err error) string {
	if refusal := refusalIn(err); refusal != nil {
		return refusal.Code
	}
	return ""
}

// explain tells an outage from a refusal, and adds the cure.
func explain(err error) error {
	state := sqlState(err)
	switch class := state[:min(len(state), 2)]; {
	case errors.Is(err, errPooler), errors.Is(err, errTransactionPooler), errors.Is(err, driver.ErrUnavailable):
		return err
	case state == "":
		return dialer.Failure(err)
	case state == divisionByZero: // see backendGuard
		return errTransactionPooler
	case state == outOfMemory:
		return fmt.Errorf("%w: %w; raise the server's max_locks_per_transaction, or lower max_locks", driver.ErrCapacity, err)
	case state == notPermitted, state == noSuchSchema:
		return fmt.Errorf("%w; have a role that may create tables run this, in a schema on this role's search_path:\n%s%s", err, schemaSQL, grantSQL)
	case state == noSuchSetting, state == protocolViolated && strings.Contains(err.Error(), "startup parameter"):
		return fmt.Errorf("%w; check the parameter's spelling against %s and those of libpq, and that Postgres is 14 or later", err, ownParams)
	case class == "28", state == protocolViolated && strings.Contains(err.Error(), "authentication failed"):
		return fmt.Errorf("%w; check the user, the password and pg_hba.conf", err)
	case class == "3D":
		return fmt.Errorf("%w; check the database's name in the URL's path", err)
	case class == "08", class == "25", class == "40", class == "53", class == "55", class == "57", class == "58",
		state == noSuchTable: // the next connection creates it
		return fmt.Errorf("%w: %w", driver.ErrUnavailable, err)
	}
	return err
}
