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

var (
	errIsCluster = errors.New("this Redis spreads its keys over slots: use redis+cluster:// or a redis.ClusterClient; for a sharded database behind a proxy, see docs/redis.md")
	errNoWait    = errors.New("replicas needs the WAIT command: grant +wait, or leave replicas out if the server lacks it")
	errIsReplica = replyError("READONLY this Redis is a replica: give the primary's address, or use redis+sentinel://")
)

// The error table. Each entry is the start of a reply. A reply that is not
// listed is a refusal, and reaches the caller as it is.
var (
	// outages come from a server that cannot serve just now.
	outages = []string{
		// It is starting, busy, or out of room.
		"LOADING", "BUSY ", "OOM", "MISCONF", "max number of clients", "Script killed",
		// It has lost a hold. This comes from our own script.
		"NOTHELD",
		// It is not the primary, or lacks replicas.
		"READONLY", "MASTERDOWN", "REDIRECT", "UNBLOCKED", "NOREPLICAS", waitOnReplica,
		// The Cluster is down, or the slot is moving.
		"CLUSTERDOWN", "TRYAGAIN", "MOVED", "ASK", "Script attempted to access a non local key",
	}
	// refusals do not pass by themselves.
	refusals = []struct {
		replies []string
		cure    string
	}{
		{[]string{"NOAUTH", "WRONGPASS", "AUTH", "invalid password"}, "check the user and password, as in redis://USER:PASSWORD@HOST"},
		{[]string{"NOPERM", "The user executing the script", "ACL failure"}, "the user needs +@connection +@scripting +@read +@write +time +info, " +
			"the keys under the prefix, +wait for replicas, and +cluster|slots in a Cluster; for a Sentinel's user, see docs/redis.md"},
		{[]string{"DB index is out of range"}, "check the database number in the URL's path"},
	}
)

const waitOnReplica = "WAIT cannot be used with replica"

// A replyError is an error that the server reported as data, such as the failure of one step of a script.
type replyError string

func (e replyError) Error() string { return string(e) }
func (replyError) RedisError()     {}

func hasPrefix(err error, prefixes ...string) bool {
	return err != nil && slices.ContainsFunc(prefixes, func(prefix string) bool { return redis.HasErrorPrefix(err, prefix) })
}

func isReply(err error) bool {
	_, replied := errors.AsType[redis.Error](err)
	return replied
}

// isRefusal reports whether the server answered, with an error that waiting will not cure.
func isRefusal(err error) bool {
	return isReply(err) && !hasPrefix(err, outages...) && !redis.IsReadOnlyError(err)
}

// inDoubt reports whether a request that ended with err may still take effect.
func inDoubt(err error) bool {
	network, ok := errors.AsType[*net.OpError](err)
	return err != nil && !isReply(err) && (!ok || network.Op != "dial")
}

// classify marks an outage as ErrUnavailable, and adds the cure to a refusal.
func classify(err error) error {
	switch {
	case err == nil:
		return nil
	case !isReply(err):
		return classifyClientError(err)
	case !isRefusal(err):
		return fmt.Errorf("%w: %w", driver.ErrUnavailable, err)
	case hasPrefix(err, "CROSSSLOT", "SELECT is not allowed in cluster mode"):
		return errIsCluster
	case hasPrefix(err, "unknown command"):
		// The reply goes on to repeat the command's arguments, which could be a password.
		command, _, _ := strings.Cut(err.Error(), ",")
		return fmt.Errorf("%w; locks need a Redis or Valkey that runs scripts; for a Sentinel, use redis+sentinel://HOST/MASTER", replyError(command))
	}
	for _, refusal := range refusals {
		if hasPrefix(err, refusal.replies...) {
			return fmt.Errorf("%w; %s", err, refusal.cure)
		}
	}
	return err
}

// classifyClientError is classify for an error that is not a reply. Most of these have no type of their own.
func classifyClientError(err error) error {
	switch text := err.Error(); {
	case errors.Is(err, redis.ErrClosed):
		return fmt.Errorf("%w; close the Locker before its client", err)
	case strings.HasPrefix(text, "redis: can't parse"), strings.HasPrefix(text, "redis: invalid reply"):
		// The error quotes the answer, which could repeat the password that was sent.
		return errors.New("the server's answer is not in Redis's protocol: check the port, and whether the server expects TLS (rediss://)")
	}
	return dialer.Failure(err)
}

// classifyAtOpen is classify for preflight, which may also meet a server of the wrong kind.
func (s *store) classifyAtOpen(err error) error {
	switch {
	case s.cluster == nil && hasPrefix(err, "MOVED", "ASK"):
		return errIsCluster
	case s.cluster == nil && (redis.IsReadOnlyError(err) || hasPrefix(err, "MASTERDOWN")):
		return errIsReplica
	case strings.Contains(err.Error(), "cluster support disabled"):
		return errors.New("this Redis is not a cluster: use redis://")
	case errors.Is(err, errNoWait):
		return err
	case errors.Is(err, errUnknownMaster):
		return errUnknownMaster
	case hasPrefix(err, "unknown command 'sentinel'"):
		return errors.New("this Redis is not a Sentinel: give the Sentinels' addresses, usually on port 26379")
	}
	return classify(err)
}
