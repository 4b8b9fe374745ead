package redislock

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/dialer"
)

var errIsCluster = errors.New("this Redis is a node of a cluster: use redis+cluster:// or a redis.ClusterClient")

// passingStates start the replies of a server that cannot serve just now.
var passingStates = []string{
	"LOADING", "READONLY", "MASTERDOWN", "CLUSTERDOWN", "TRYAGAIN", "MOVED", "ASK", "NOREPLICAS",
	"BUSY", "OOM", "MISCONF", "UNBLOCKED", "max number of clients", "WAIT cannot be used with replica",
}

func hasPrefix(err error, prefixes ...string) bool {
	return err != nil && slices.ContainsFunc(prefixes, func(prefix string) bool { return redis.HasErrorPrefix(err, prefix) })
}

func isReply(err error) bool {
	_, replied := errors.AsType[redis.Error](err)
	return replied
}

// inDoubt reports whether a request that ended with err may still take effect.
func inDoubt(err error) bool {
	network, ok := errors.AsType[*net.OpError](err)
	return err != nil && !isReply(err) && (!ok || network.Op != "dial")
}

// classify tells an outage from a refusal.
func classify(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, redis.ErrClosed):
		return fmt.Errorf("%w; close the Locker before its client", err)
	case !isReply(err):
		return dialer.Failure(err)
	case hasPrefix(err, passingStates...):
		return fmt.Errorf("%w: %w", driver.ErrUnavailable, err)
	case hasPrefix(err, "NOAUTH", "WRONGPASS", "AUTH", "invalid password"):
		return fmt.Errorf("%w; check the user and password, as in redis://USER:PASSWORD@HOST", err)
	case hasPrefix(err, "NOPERM", "The user executing the script", "ACL failure"):
		return fmt.Errorf("%w; the user needs +@scripting +@read +@write +time +wait, and the keys under the prefix", err)
	}
	return err
}

// explain is classify for the first request, which also meets servers of the wrong kind.
func explain(err error) error {
	switch text := err.Error(); {
	case hasPrefix(err, "MOVED", "SELECT is not allowed in cluster mode"):
		return errIsCluster
	case strings.Contains(text, "cluster support disabled"):
		return errors.New("this Redis is not a cluster: use redis://")
	case errors.Is(err, errUnknownMaster):
		return errUnknownMaster
	case hasPrefix(err, "unknown command 'sentinel'"):
		return errors.New("this Redis is not a Sentinel: give the Sentinels' addresses, usually on port 26379")
	case hasPrefix(err, "unknown command"):
		// The reply repeats the command's arguments, which could be a password.
		return errors.New("this server does not run scripts: if it is a Sentinel, use redis+sentinel://HOST/MASTER")
	}
	return classify(err)
}
