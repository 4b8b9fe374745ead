package etcdlock

import (
	"errors"
	"fmt"
	"slices"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"

	"github.com/distlock/distlock/driver"
)

func leaseIsGone(err error) bool { return errors.Is(err, rpctypes.ErrLeaseNotFound) }

// wasRefused reports whether etcd turned a request away, so that it never takes effect.
func wasRefused(err error) bool {
	reply, ok := errors.AsType[rpctypes.EtcdError](err)
	return ok && slices.Contains([]codes.Code{codes.InvalidArgument, codes.PermissionDenied, codes.NotFound, codes.OutOfRange}, reply.Code())
}

// classify tells an outage from a refusal.
func (s *store) classify(err error) error {
	if err != nil && s.life.Err() == nil && s.client.Ctx().Err() != nil {
		return errors.New("the etcd client is closed: close the Locker before its client")
	}
	return classify(err)
}

func classify(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, rpctypes.ErrAuthFailed), errors.Is(err, rpctypes.ErrUserEmpty):
		return fmt.Errorf("%w; check the user and password, as in etcd://USER:PASSWORD@HOST", err)
	case errors.Is(err, rpctypes.ErrPermissionDenied):
		return fmt.Errorf("%w; the user needs a role with readwrite on the prefix", err)
	case wasRefused(err) && !errors.Is(err, rpctypes.ErrAuthOldRevision):
		return err
	}
	return fmt.Errorf("%w: %w", driver.ErrUnavailable, err)
}
