package redislock

import (
	"context"
	"fmt"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/dialer"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/lazy"
	"github.com/distlock/distlock/internal/tasks"
)

// A store is the driver of one Locker.
type store struct {
	config   driver.Config
	client   redis.UniversalClient
	replicas int
	// identify, if set, is given the run ID of the server behind each new connection, and may refuse it.
	identify func(runID string) error

	// These are set only if the client was made from a URL.
	closers     []func() error
	conns       *dialer.Set
	inline      *redis.Client // sends unbatched requests, which are cancelled by dropping inlineConns; nil in a Cluster
	inlineConns *dialer.Set
	finder      *primaryFinder // nil without Sentinels

	cluster    clusterClient // nil unless client is a ClusterClient
	layout     layout
	scripts    scripts
	markers    markers
	metadata   format.MetadataWriter
	subscriber subscriber
	tasks      tasks.Group
	logged     sync.Map // the messages that logOnce has written
	nodes      sync.Map // address to *batch.Batcher[*operation]
}

type clusterClient interface {
	MasterForKey(ctx context.Context, key string) (*redis.Client, error)
	ForEachMaster(ctx context.Context, fn func(context.Context, *redis.Client) error) error
	ReloadState(ctx context.Context)
}

// connect finishes setting up the store, and closes it if that fails.
func (s *store) connect(ctx context.Context) (_ driver.Driver, err error) {
	s.cluster, _ = s.client.(clusterClient)
	s.markers.store = s
	s.metadata = format.NewMetadataWriter(s.config.Owner)
	subscription := s.client.Subscribe(context.Background())
	s.subscriber.subscription = subscription
	defer func() {
		if err != nil || s.config.Offline {
			_ = s.Close(ctx)
		}
	}()
	if err := s.applySettings(); err != nil {
		return nil, err
	}
	if s.layout, err = newLayout(s.config.Prefix, s.cluster != nil); err != nil {
		return nil, err
	}
	if s.config.Offline {
		return lazy.Offline(guarantees(false)), nil
	}
	_, err = tasks.Await(ctx, &s.tasks, func() (struct{}, error) {
		if err := s.preflight(ctx); err != nil {
			return struct{}{}, s.classifyAtOpen(err)
		}
		s.scripts = newScripts(s.layout, !s.config.NoGracePeriod)
		return struct{}{}, s.listen(ctx, subscription)
	})
	return s, err
}

func (s *store) applySettings() error {
	for _, setting := range s.config.Settings {
		if count, ok := setting.(replicas); ok {
			s.replicas = int(count)
		}
	}
	if s.replicas < 0 {
		return fmt.Errorf("WithReplicas(%d): give 0 or more", s.replicas)
	}
	return nil
}

func guarantees(quiet bool) driver.Guarantees {
	return driver.Guarantees{
		AcrossProcesses: true, AcrossMachines: true, Expiry: true, Fencing: true, Fair: true, Quiet: quiet, SurvivesReconnect: true,
		Readers: true, Permits: true, Inspection: true, ResultBytes: format.LargeResult,
	}
}

func (s *store) Info() driver.Info {
	return driver.Info{
		TTL: s.config.TTL, Guarantees: guarantees(s.subscriber.listener != noListener),
		Results: s, Inspector: s, Tokens: s, Markers: &s.markers, MaxSequence: maxSequence, Sharded: s.layout.clustered,
	}
}

func (s *store) Close(ctx context.Context) error {
	if s.conns != nil {
		s.conns.Close()
	}
	// Closing a subscription blocks while it reconnects, and a dial of the user's own client cannot be interrupted.
	s.tasks.Go(func() { s.subscriber.replace(nil) })
	for _, closeClient := range s.closers {
		_ = closeClient() // its connections are closed already
	}
	s.tasks.Close(ctx)
	return nil
}
