package etcdlock

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/distlock/distlock/driver"
)

// code returns err's gRPC code, and false if err comes from neither etcd nor gRPC.
func code(err error) (codes.Code, bool) {
	if reply, ok := errors.AsType[rpctypes.EtcdError](err); ok {
		return reply.Code(), true
	}
	reply, ok := status.FromError(err)
	return reply.Code(), ok
}

func hasCode(err error, wanted ...codes.Code) bool {
	got, _ := code(err)
	return slices.Contains(wanted, got)
}

func leaseIsGone(err error) bool { return errors.Is(err, rpctypes.ErrLeaseNotFound) }

// isFromLearner reports whether a learner refused the request. It matches the text, so that it needs no particular gRPC code.
func isFromLearner(err error) bool {
	return err != nil && strings.Contains(err.Error(), "rpc not supported for learner")
}

// exceedsMessageSize reports whether gRPC found a request or its reply too large.
func exceedsMessageSize(err error) bool {
	return hasCode(err, codes.ResourceExhausted) && strings.Contains(err.Error(), "larger than max")
}

// wasRefused reports whether etcd rejected a request, which therefore never takes effect.
func wasRefused(err error) bool {
	return hasCode(err, codes.InvalidArgument, codes.PermissionDenied, codes.NotFound,
		codes.OutOfRange, codes.Unauthenticated, codes.Unimplemented)
}

// hitSizeLimit reports whether a request failed because of the quota or a message size. It is no longer in flight,
// but it may have taken effect: etcd applies the write that crosses its quota, and only the reply may have been too large.
func hitSizeLimit(err error) bool {
	return errors.Is(err, rpctypes.ErrNoSpace) || exceedsMessageSize(err)
}

// mayPassInHalves reports whether a failed batch should be sent again in two halves. Either it was too
// large for limits that etcd does not report, or one bad request in it made the others fail.
func mayPassInHalves(err error) bool { return wasRefused(err) || hitSizeLimit(err) }

// classify is the error table. It marks a temporary error as an outage, and adds advice to a permanent one.
func classify(err error) error {
	is := func(targets ...error) bool {
		return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
	}
	_, fromStore := code(err)
	var advice string
	switch {
	case is(context.Canceled, context.DeadlineExceeded, io.EOF),
		is(rpctypes.ErrAuthOldRevision, rpctypes.ErrInvalidAuthToken), // The client logs in again.
		is(rpctypes.ErrNotLeader, rpctypes.ErrNotCapable), isFromLearner(err):
		return fmt.Errorf("%w: %w", driver.ErrUnavailable, err)
	case is(rpctypes.ErrAuthFailed, rpctypes.ErrUserEmpty, rpctypes.ErrUserNotFound):
		advice = "check the user and password, as in etcd://USER:PASSWORD@HOST"
	case is(rpctypes.ErrPermissionDenied):
		advice = "the user needs a role with readwrite on the prefix"
	case is(rpctypes.ErrNoSpace):
		advice = "compact and defragment etcd, and then run etcdctl alarm disarm"
	case is(rpctypes.ErrTooManyOps):
		advice = "start etcd with a --max-txn-ops of 3 or more"
	case is(rpctypes.ErrRequestTooLarge), exceedsMessageSize(err):
		advice = "use a shorter name, or raise etcd's --max-request-bytes and the client's message sizes"
	case hasCode(err, codes.DataLoss):
		advice = "see etcdctl alarm list, and replace the corrupt member"
	case hasCode(err, codes.Unimplemented):
		advice = "the endpoint must be the client port of etcd 3.4 or later"
	case !fromStore, wasRefused(err), hasCode(err, codes.FailedPrecondition):
		return err
	default: // no leader, a timeout, too many requests, a broken connection
		return fmt.Errorf("%w: %w", driver.ErrUnavailable, err)
	}
	return fmt.Errorf("%w; %s", err, advice)
}
