package redislock

import (
	"context"
	"log/slog"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"
)

// preflight proves that the store can serve, finds out whether it has slots, and
// warns of settings that would weaken a lock. Its errors are for classifyAtOpen.
func (s *store) preflight(ctx context.Context) error {
	key, otherKey := s.layout.probe("0"), s.layout.probe("1") // in different slots
	// A single server gets both keys at once, since a Cluster node that was taken
	// for one would serve a lone key if it happened to own that slot.
	keys := []string{key, otherKey}
	if s.cluster != nil {
		keys = keys[:1]
	}
	if err := s.client.Eval(ctx, renewScript.source, keys, 0, key, "none").Err(); err != nil {
		return err
	}
	primary, _, err := s.primary(ctx, key)
	if err != nil {
		return err
	}
	if s.replicas > 0 {
		if err := primary.Process(ctx, redis.NewIntCmd(ctx, "wait", 0, 1)); isRefusal(err) {
			return errNoWait
		} else if err != nil {
			return err
		}
	}
	if s.cluster == nil {
		return s.checkServer(ctx, primary)
	}

	// A ClusterClient may stand for one plain server, as NewFailoverClusterClient's does.
	// The Locker must then use the same keys as that server's other clients.
	if err := primary.Eval(ctx, "return 1", []string{key, otherKey}).Err(); err == nil {
		all, err := s.primaries(ctx)
		if err != nil {
			return err
		}
		s.layout.clustered = len(all) != 1
	} else if !isRefusal(err) {
		return err
	}
	if s.layout.clustered && !s.config.NoGracePeriod {
		s.markers.overlap = clusterOverlap(ctx, primary)
	}
	return s.checkServer(ctx, primary)
}

// onConnect examines the server behind each new connection of a client that was made from a URL.
func (s *store) onConnect(ctx context.Context, conn *redis.Conn) error {
	return s.checkServer(ctx, conn)
}

// checkServer refuses a replica, except in a Cluster, and warns of a server's settings.
func (s *store) checkServer(ctx context.Context, node redis.Cmdable) error {
	info, err := node.Info(ctx).Result()
	if isRefusal(err) && !hasPrefix(err, "NOAUTH") {
		return nil // the grace period refuses such a server, unless it is off
	} else if err != nil {
		return err
	}
	field := func(name string) string {
		_, rest, _ := strings.Cut(info, "\n"+name+":")
		value, _, _ := strings.Cut(rest, "\r")
		return value
	}
	if field("role") == "slave" {
		if s.cluster != nil || field("cluster_enabled") == "1" {
			return nil // the client asks replicas for the topology, and a plain client is redirected
		}
		return errIsReplica
	}
	if s.identify != nil {
		if err := s.identify(field("run_id")); err != nil {
			return err
		}
	}
	if connected, err := strconv.Atoi(field("connected_slaves")); err == nil && connected < s.replicas {
		s.logOnce(ctx, slog.LevelWarn, "distlock: no lock is granted while Redis has fewer replicas than must "+
			"acknowledge it; add some, or lower replicas", "connected", connected, "replicas", s.replicas)
	}
	if field("aof_enabled") == "0" {
		s.logOnce(ctx, slog.LevelInfo, "distlock: a restart of Redis drops the stored results; set appendonly to yes")
	}
	return nil
}

func (s *store) logOnce(ctx context.Context, level slog.Level, message string, attributes ...any) {
	if _, repeated := s.logged.LoadOrStore(message, true); !repeated {
		s.config.Logger.Log(ctx, level, message, attributes...)
	}
}
