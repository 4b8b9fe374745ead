package mysqllock

import (
	"errors"
	"fmt"
	"slices"

	"github.com/go-sql-driver/mysql"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/dialer"
)

var (
	errClosed = fmt.Errorf("%w: the connection is closed", driver.ErrUnavailable)
	errSilent = fmt.Errorf("%w: the connection has been silent for too long", driver.ErrUnavailable)
	errUnfit  = fmt.Errorf("%w: the server has become read-only, or a proxy has moved the connection to another session", driver.ErrUnavailable)
)

// The server's error numbers.
const (
	databaseDenied = 1044
	accessDenied   = 1045
	noSuchDatabase = 1049
	noSuchThread   = 1094
	killDenied     = 1095
	tableDenied    = 1142
	columnDenied   = 1143
	noSuchTable    = 1146
	lockTimedOut   = 1205
	accountDenied  = 1698
	needsTLS       = 3159
	rowIsLocked    = 3572 // MySQL's answer to NOWAIT; MariaDB's is lockTimedOut
)

// passing lists the errors that waiting may cure.
var passing = []uint16{
	1021, 1037, 1038, 1041, 1114, 1135, 1180, // out of disk, memory or threads
	1040, 1203, 1226, // too many connections
	1053, 1152, 1158, 1159, 1160, 1161, 1184, 1927, 4031, // the connection is ending
	1317, 1969, 3024, // the statement was stopped
	1290, 1792, 1836, // read-only, as in a failover
	lockTimedOut, 1213, 1412, noSuchTable, // another's statement was in the way
}

// misconfigured lists the client's errors that waiting will not cure.
var misconfigured = []error{mysql.ErrCleartextPassword, mysql.ErrNativePassword, mysql.ErrOldPassword, mysql.ErrUnknownPlugin, mysql.ErrPktTooLarge}

// errorNumber is 0 unless the server refused something.
func errorNumber(err error) uint16 {
	if refusal, ok := errors.AsType[*mysql.MySQLError](err); ok {
		return refusal.Number
	}
	return 0
}

// explain tells an outage from a refusal, and adds the cure.
func explain(err error) error {
	switch number := errorNumber(err); {
	case err == nil, errors.Is(err, driver.ErrUnavailable), slices.ContainsFunc(misconfigured, func(known error) bool { return errors.Is(err, known) }):
		return err
	case errors.Is(err, mysql.ErrNoTLS):
		return fmt.Errorf("%w; give the server a certificate, or connect with tls=false", err)
	case number == 0:
		return dialer.Failure(err)
	case slices.Contains(passing, number):
		return fmt.Errorf("%w: %w", driver.ErrUnavailable, err)
	case number == accessDenied, number == accountDenied, number == needsTLS:
		return fmt.Errorf("%w; check the user, the password, and whether the account needs TLS", err)
	case number == databaseDenied, number == noSuchDatabase:
		return fmt.Errorf("%w; check the database's name in the URL's path, and that the user has rights in it", err)
	case number == tableDenied, number == columnDenied:
		return fmt.Errorf("%w; have a user who may create tables run this in the same database:\n%s%s", err, schemaSQL, grantSQL)
	case number == killDenied:
		return fmt.Errorf("%w; connect as the holder's user, or as one with the right CONNECTION ADMIN", err)
	}
	return err
}
