package mysqllock

import (
	"context"
	"crypto/tls"
	"database/sql"
	sqldriver "database/sql/driver"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"

	"github.com/go-sql-driver/mysql"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/dialer"
)

var errStaleConn = fmt.Errorf("%w: the server has become read-only, or a proxy has moved the connection to another session", driver.ErrUnavailable)

// A readOnlyError refuses a new connection to a server that is not the primary.
type readOnlyError struct{ setting string }

func (e readOnlyError) Error() string {
	return e.setting + " is on, so this server is read-only, as a replica is, and its locks would not exclude anyone on the primary: give the primary's address"
}

// The error numbers that the code acts on.
const (
	duplicateKey = 1062
	noSuchTable  = 1146
	lockTimedOut = 1205
	deadlock     = 1213
	notPrimary   = 1231 // "wrong value for variable", which is how requirePrimary fails
	rowIsLocked  = 3572 // MySQL's answer to NOWAIT; MariaDB's is lockTimedOut

	mariaDBTimedOut = 1969
	mySQLTimedOut   = 3024
)

// serverErrors says what the errors of the servers, and of routers in front of
// them, mean to a caller. An error that is not listed is a refusal.
var serverErrors = []struct {
	numbers []uint16
	// outage is set if waiting may cure the error. Otherwise advice says what does.
	outage bool
	advice string
}{
	{outage: true, numbers: []uint16{
		1021, 1026, 1030, 1037, 1038, 1041, 1114, 1135, 1206, 1637, 3015, 3019, 3675, 3950, 4081, // out of disk, memory, threads or undo space
		1040, 1203, 1226, // too many connections
		1042, 1152, 1154, 1155, 1156, 1157, 1158, 1159, 1160, 1161, 1184, 1927, 3169, 4031, // the connection broke or was ended
		1047, 1053, 3032, 3168, 6400, 6401, // the server is starting, stopping or offline
		1015, 1036, 1290, 1792, 1836, 1874, 3989, // the server is read-only, as in a failover
		1180, 1181, 3100, 3101, 3781, 3782, 3796, 3797, 3798, 3799, 4094, // a commit failed, or the replication group is changing
		1317, mariaDBTimedOut, mySQLTimedOut, // the statement was stopped
		1020, noSuchTable, lockTimedOut, deadlock, 1412, 1689, 3058, // another client's statement was in the way
		2002, 2003, 2006, 2013, 2055, 9001, // a router or ProxySQL cannot reach the server
	}},
	{numbers: []uint16{1045, 1698, 3159}, advice: "check the user, the password, and whether the account needs TLS"},
	{numbers: []uint16{1820, 1862}, advice: "the password has expired, so set a new one with ALTER USER"},
	{numbers: []uint16{3118, 3955, 4150, 4151}, advice: "have an administrator unlock the account"},
	{numbers: []uint16{1129, 1130}, advice: "have an administrator allow connections from this host"},
	{numbers: []uint16{1044, 1049}, advice: "check the database's name in the URL's path, and that the user has rights in it"},
	{numbers: []uint16{1142, 1143}, advice: "have a user who may create tables run this in the same database:\n" + schemaSQL + grantSQL},
	{numbers: []uint16{1153}, advice: "raise the server's max_allowed_packet to 1M"},
}

// brokenConnection lists the ways, other than a [net.Error], in which the client reports that it got no answer.
var brokenConnection = []error{
	mysql.ErrInvalidConn, mysql.ErrMalformPkt, mysql.ErrPktSync, mysql.ErrPktSyncMul, sqldriver.ErrBadConn, sql.ErrConnDone,
	io.EOF, io.ErrUnexpectedEOF, io.ErrClosedPipe, io.ErrShortWrite, context.Canceled,
	mysql.ErrBusyBuffer, // MySQL's notice that it has closed an idle connection arrived together with a reply
}

// errorNumber is 0 unless the server refused something.
func errorNumber(err error) uint16 {
	if refusal, ok := errors.AsType[*mysql.MySQLError](err); ok {
		return refusal.Number
	}
	return 0
}

// isContention reports whether a statement gave up because another transaction was in its way.
func isContention(err error) bool {
	return slices.Contains([]uint16{lockTimedOut, deadlock, duplicateKey, mariaDBTimedOut, mySQLTimedOut}, errorNumber(err))
}

func ignoreMissingTable(err error) error {
	if errorNumber(err) == noSuchTable {
		return nil
	}
	return err
}

// classify wraps an outage in ErrUnavailable, and adds advice to a refusal.
func classify(err error) error {
	if err == nil || errors.Is(err, driver.ErrUnavailable) {
		return err
	}
	number := errorNumber(err)
	for _, kind := range serverErrors {
		switch {
		case !slices.Contains(kind.numbers, number):
		case kind.outage:
			return fmt.Errorf("%w: %w", driver.ErrUnavailable, err)
		default:
			return fmt.Errorf("%w; %s", err, kind.advice)
		}
	}
	switch {
	case errors.Is(err, mysql.ErrNoTLS):
		return fmt.Errorf("%w; give the server a certificate, or connect with tls=false", err)
	case is[net.Error](err), is[*tls.CertificateVerificationError](err), is[readOnlyError](err),
		slices.ContainsFunc(brokenConnection, func(known error) bool { return errors.Is(err, known) }):
		return dialer.Failure(err)
	}
	return err
}

func is[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}
