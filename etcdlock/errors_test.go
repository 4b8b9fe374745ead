package etcdlock

import (
	"context"
	"errors"
	"io"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/tasks"
)

func TestErrorTable(t *testing.T) {
	for outage, causes := range map[bool][]error{
		true: {
			context.DeadlineExceeded, io.EOF, rpctypes.ErrNoLeader, rpctypes.ErrNotLeader, rpctypes.ErrLeaderChanged, rpctypes.ErrNotCapable,
			rpctypes.ErrStopped, rpctypes.ErrTimeout, rpctypes.ErrTimeoutDueToLeaderFail, rpctypes.ErrTimeoutDueToConnectionLost,
			rpctypes.ErrTimeoutWaitAppliedIndex, rpctypes.ErrUnhealthy, rpctypes.ErrTooManyRequests, rpctypes.ErrAuthOldRevision,
			rpctypes.ErrInvalidAuthToken, rpctypes.Error(rpctypes.ErrGRPCNotSupportedForLearner),
			status.Error(codes.Unavailable, "connection reset"), status.Error(codes.Unknown, "raft proposal dropped"),
		},
		false: {
			rpctypes.ErrAuthFailed, rpctypes.ErrUserEmpty, rpctypes.ErrUserNotFound, rpctypes.ErrPermissionDenied, rpctypes.ErrNoSpace,
			rpctypes.ErrCorrupt, rpctypes.ErrTooManyOps, rpctypes.ErrRequestTooLarge, rpctypes.ErrDuplicateKey, rpctypes.ErrLeaseTTLTooLarge,
			status.Error(codes.ResourceExhausted, "trying to send message larger than max (3 vs. 2)"),
			status.Error(codes.Unimplemented, "unknown service"), status.Error(codes.Unauthenticated, "a proxy wants a login"), tasks.ErrClosed,
		},
	} {
		for _, cause := range causes {
			if err := classify(cause); errors.Is(err, driver.ErrUnavailable) != outage || !errors.Is(err, cause) {
				t.Errorf("%v: got %q, want an outage: %t", cause, err, outage)
			}
		}
	}
}
