package redislock

import (
	"context"
	"errors"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock/internal/tasks"
)

// examine proves that the store answers, and looks for what would weaken a lock there.
func (s *store) examine(ctx context.Context) error {
	if _, err := s.client.Eval(ctx, renewScript.source, []string{s.layout.sides + "probe"}, 0, "none").Result(); err != nil {
		return explain(err)
	}
	if s.cluster == nil {
		return s.examineNode(ctx, s.client)
	}
	// One shard that hangs must not keep the Locker from the others.
	ctx, cancel := context.WithTimeout(ctx, s.config.Timeout)
	defer cancel()
	_, _ = tasks.Await(ctx, &s.tasks, func() (struct{}, error) {
		return struct{}{}, s.cluster.ForEachMaster(ctx, func(ctx context.Context, node *redis.Client) error {
			return s.examineNode(ctx, node)
		})
	})
	return nil
}

func (s *store) examineNode(ctx context.Context, node redis.Cmdable) error {
	info, err := node.Info(ctx).Result()
	if err != nil {
		s.config.Logger.Warn("distlock: cannot read INFO, so it is not known whether Redis may evict locks", "error", err)
		return nil
	}
	field := func(name string) string {
		_, rest, _ := strings.Cut(info, "\n"+name+":")
		value, _, _ := strings.Cut(rest, "\r")
		return value
	}
	if policy := field("maxmemory_policy"); policy != "" && policy != "noeviction" {
		s.config.Logger.Warn("distlock: Redis may evict a lock that is held; set maxmemory-policy to noeviction", "policy", policy)
	}
	if s.replicas == 0 {
		s.config.Logger.Info("distlock: no replica acknowledgement is awaited, so a failover may drop a lock that is held; if Redis has replicas, set replicas=1")
	} else if connected, err := strconv.Atoi(field("connected_slaves")); err == nil && connected < s.replicas {
		s.config.Logger.Warn("distlock: no lock is granted while Redis has fewer replicas than must acknowledge it; add some, or lower replicas", "connected", connected, "replicas", s.replicas)
	}
	if field("aof_enabled") == "0" {
		s.config.Logger.Info("distlock: a restart of Redis drops the locks that are held, and results; set appendonly to yes")
	}
	switch {
	case s.cluster != nil:
	case field("cluster_enabled") == "1":
		return errIsCluster
	case field("role") == "slave":
		return errors.New("this Redis is a replica: give the primary's address, or use redis+sentinel://")
	}
	return nil
}
