package zklock

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/go-zookeeper/zk"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/dialer"
	"github.com/distlock/distlock/internal/format"
)

// These are ZooKeeper's codes for the refusals that the client has no error values for.
const (
	codeMarshalling   = -5
	codeUnimplemented = -6
	codeLocalSession  = -120
	codeLoginRequired = -124
	codeQuotaExceeded = -125
)

// invalidPaths lists the errors that are caused by the lock's name.
var invalidPaths = []error{zk.ErrInvalidPath, zk.ErrBadArguments, zk.ErrNoChildrenForEphemerals}

// A refusal is an error of the driver's own that waiting does not cure.
type refusal struct{ error }

// errorCode returns the code in an error that the client has no value for, and otherwise 0.
func errorCode(err error) int {
	if err == nil {
		return 0
	}
	for errors.Unwrap(err) != nil {
		err = errors.Unwrap(err)
	}
	code, _ := strconv.Atoi(strings.TrimPrefix(err.Error(), "unknown error: "))
	return code
}

func isAny(err error, targets ...error) bool {
	return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
}

// adviceFor is the table of refusals, which waiting does not cure. It returns the
// cure, or "" for an error that may pass: a lost connection, a timeout (-7, -122),
// an expired, moved or unknown session (-12), a read-only server (-119),
// throttling (-127), or a fault inside the server (-1 to -3).
func adviceFor(err error) string {
	switch code := errorCode(err); {
	case isAny(err, zk.ErrNoAuth, zk.ErrAuthFailed, zk.ErrInvalidACL):
		return "check the user and password, as in zk://USER:PASSWORD@HOST, " +
			"and that the ACL above the locks lets that user create, read and delete"
	case code == codeLoginRequired:
		return "the server requires a login (enforce.auth.enabled or sessionRequireClientSASLAuth): " +
			"write zk://USER:PASSWORD@HOST if enforce.auth.schemes has digest, " +
			"or give a client certificate if it has x509; SASL is not supported"
	case code == codeLocalSession:
		return "the server has localSessionsEnabled, and a local session cannot hold a lock: " +
			"also set localSessionsUpgradingEnabled=true"
	case code == codeQuotaExceeded:
		return "a hard quota on the locks' path is used up: raise it with zkCli's setquota"
	case code == codeMarshalling, code == codeUnimplemented, errors.Is(err, zk.ErrAPIError):
		return "the server cannot carry out this request: use Apache ZooKeeper 3.6 or later"
	}
	return ""
}

// wentThroughQuorum reports whether a write with this outcome was ordered by the
// leader and logged by a quorum, which proves that its session was alive.
func wentThroughQuorum(err error) bool {
	return err == nil || isAny(err, zk.ErrNoNode, zk.ErrNodeExists, zk.ErrNotEmpty, zk.ErrNoAuth)
}

// wasRefused reports whether a request surely had no effect.
func wasRefused(err error) bool {
	return err != nil && (wentThroughQuorum(err) || isAny(err, invalidPaths...) || adviceFor(err) != "")
}

// classify tells an outage from a refusal.
func classify(err error) error {
	switch {
	case err == nil, isAny(err, driver.ErrLost, format.ErrDamaged), errors.As(err, new(refusal)):
		return err
	case isAny(err, invalidPaths...):
		return fmt.Errorf("%w: with an empty prefix it must be a ZooKeeper path, such as /locks/job: %w",
			driver.ErrInvalidName, err)
	case adviceFor(err) != "":
		return fmt.Errorf("%w; %s", err, adviceFor(err))
	}
	return dialer.Failure(err)
}

// isConflict reports whether another client changed a node between a read and a write.
func isConflict(err error) bool {
	return errors.Is(err, zk.ErrBadVersion) || errors.Is(err, zk.ErrNoNode)
}

// orAbsent treats a missing node as a success.
func orAbsent(err error) error {
	if errors.Is(err, zk.ErrNoNode) {
		return nil
	}
	return err
}
