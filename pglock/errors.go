package pglock

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/dialer"
)

const poolerModes = "mode=lease, or mode=row if plain SQL must be kept out too"

var (
	errStandby = fmt.Errorf("%w: this Postgres is a standby or read-only, so its locks would not exclude anyone on the primary: "+
		"give the primary's address, or list every host", driver.ErrUnavailable)
	errPooler = errors.New("advisory locks are unsafe behind a pooler in transaction mode, and this connection goes through a pooler: " +
		"connect to Postgres directly, add pooler=session if the pooler is in session mode, or use " + poolerModes)
	errTransactionPooler = errors.New("pooler=session was given, but the pooler gives one server connection to several clients, " +
		"as in transaction mode: connect to Postgres directly, or use " + poolerModes)
	errCockroach  = errors.New("CockroachDB is not supported, because it lacks the advisory locks of Postgres: use another store")
	errReplaced   = fmt.Errorf("%w: the connection's server is no longer the primary", driver.ErrUnavailable)
	errOutOfRange = fmt.Errorf("%w: the next range of tokens is not reserved yet", driver.ErrUnavailable)
)

// The SQLSTATE codes that are used outside errorTable.
const (
	lockTimedOut     = "55P03"
	deadlockDetected = "40P01"
	outOfMemory      = "53200"
	notPermitted     = "42501"
	limitExceeded    = "54000"
	noSuchTable      = "42P01"
	noSuchFunction   = "42883"
	readOnly         = "25006"
	divisionByZero   = "22012"
)

const (
	checkLogin     = "check the user, the password and pg_hba.conf"
	checkDatabase  = "check the database's name in the URL's path"
	checkParameter = "check the parameter's spelling against " + ownParams + " and those of libpq"
)

var (
	statements        = ":\n" + schemaSQL + leasesSQL + grantSQL
	createTablesFirst = "have a role that may create tables run this, in a schema on this role's search_path" + statements
)

// errorTable classifies the errors of servers and poolers. The first row that
// matches counts. An error that matches none is a refusal, which waiting does not cure.
var errorTable = []struct {
	state string // a SQLSTATE, or its class
	text  string // a part of the message or of the routine's name, if the code says too little
	kind  error  // nil for a refusal
	cure  string
}{
	// Poolers use one code for nearly everything: PgBouncer 08P01, and others XX000.
	{state: "08P01", text: "startup parameter", cure: checkParameter},
	{state: "08P01", text: "no such database", cure: checkDatabase},
	{state: "08P01", text: "no such user", cure: checkLogin},
	{state: "08P01", text: "not allowed"},
	{state: "08P01", text: "SSL required", cure: "add sslmode=require"},
	{text: "authentication failed", cure: checkLogin},
	{state: "XX000", text: "user not found", cure: checkLogin},
	{state: "XX000", kind: driver.ErrUnavailable},
	{state: "08", kind: driver.ErrUnavailable}, // the connection failed

	{state: "P0001", text: "publication", cure: "run this on each subscriber first, and then here" + statements},
	{state: "P0001", text: "schemas", cure: "give every role one schema with them first on its search_path. " +
		"If the schemas are meant to be apart, run this in each" + statements},
	{state: "28", cure: checkLogin},
	{state: "3D", cure: checkDatabase},
	{state: "3F", cure: createTablesFirst}, // no schema on the search_path exists
	{state: notPermitted, text: "InitPostgres", cure: checkLogin},
	{state: notPermitted, text: "CheckMyDatabase", cure: "grant the role CONNECT on the database"},
	{state: notPermitted, text: "set_config_option", cure: "remove that parameter"},
	{state: notPermitted, cure: createTablesFirst},
	{state: "42704", cure: checkParameter + ", and that Postgres is 14 or later"},
	{state: "55P02", cure: "remove that parameter"}, // only the server's configuration can set it
	{state: "53400"}, // a configured limit, such as temp_file_limit
	{state: outOfMemory, kind: driver.ErrCapacity, cure: "raise the server's max_locks_per_transaction, or lower max_locks"},

	{state: "0A000", text: "get_relation_info", kind: driver.ErrUnavailable},           // a standby cannot read an unlogged table
	{state: noSuchTable, kind: driver.ErrUnavailable},                                  // the next connection creates it
	{state: noSuchFunction, text: "distlock_edit_leases", kind: driver.ErrUnavailable}, // likewise
	{state: "42P07", kind: driver.ErrUnavailable},                                      // a restore is creating the same table
	{state: "23505", kind: driver.ErrUnavailable},                                      // likewise
	{state: "25", kind: driver.ErrUnavailable},                                         // read-only, or the transaction timed out
	{state: "40", kind: driver.ErrUnavailable},                                         // a conflict with another transaction
	{state: "53", kind: driver.ErrUnavailable},                                         // out of connections or disk space
	{state: "55", kind: driver.ErrUnavailable},                                         // an object is locked, or was replaced
	{state: "57", kind: driver.ErrUnavailable},                                         // cancelled, starting up or shutting down
	{state: "58", kind: driver.ErrUnavailable},                                         // an I/O error
	{state: "72", kind: driver.ErrUnavailable},                                         // the snapshot is too old
}

func sqlState(err error) string {
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok {
		return refusal.Code
	}
	return ""
}

// classify tells an outage from a refusal, and adds the cure.
func classify(err error) error {
	refusal, fromServer := errors.AsType[*pgconn.PgError](err)
	switch {
	case !fromServer:
		return classifyClientError(err)
	case refusal.Code == divisionByZero: // see guard
		return errTransactionPooler
	}
	for _, row := range errorTable {
		if !strings.HasPrefix(refusal.Code, row.state) || !strings.Contains(refusal.Message+" "+refusal.Routine, row.text) {
			continue
		}
		if row.kind != nil {
			err = fmt.Errorf("%w: %w", row.kind, err)
		}
		if row.cure != "" {
			err = fmt.Errorf("%w; %s", err, row.cure)
		}
		break
	}
	return err
}

// A dialError is a failure of the network, whatever type the user's own dialer gave it.
type dialError struct{ error }

func (e dialError) Unwrap() error { return e.error }

// classifyClientError takes only a failure of the network for an outage. The
// rest are our own mistakes, those of a hook, or terms that the server does not meet.
func classifyClientError(err error) error {
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, network := errors.AsType[net.Error](err)
	_, dialing := errors.AsType[dialError](err)
	ended := slices.ContainsFunc([]error{io.EOF, io.ErrUnexpectedEOF, pgconn.ErrConnClosed, context.Canceled},
		func(cause error) bool { return errors.Is(err, cause) })
	if (untrusted || network || dialing || ended) && !errors.Is(err, driver.ErrUnavailable) {
		return dialer.Failure(err)
	}
	return err
}
