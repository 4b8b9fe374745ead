package redislock

import (
	"context"
	"fmt"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/dialer"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/tasks"
)

// A store is the driver of one Locker.
type store struct {
	settings
	config driver.Config
	client redis.UniversalClient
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
	nodes      sync.Map // address to *tasks.Batcher[*operation]
}

type clusterClient interface {
	MasterForKey(ctx context.Context, key string) (*redis.Client, error)
	ForEachMaster(ctx context.Context, fn func(context.Context, *redis.Client) error) error
	ReloadState(ctx context.Context)
}

// newConnector checks the settings. attach gives each new store its client.
func newConnector(config driver.Config, chosen settings, clustered bool, attach func(*store)) (*driver.Connector, error) {
	driver.Apply(config, &chosen)
	if chosen.replicas < 0 {
		return nil, fmt.Errorf("WithReplicas(%d): give 0 or more", chosen.replicas)
	}
	layout, err := newLayout(config.Prefix, clustered)
	if err != nil {
		return nil, err
	}
	return &driver.Connector{Guarantees: guarantees(false), Connect: func(ctx context.Context) (driver.Driver, error) {
		s := &store{settings: chosen, config: config, layout: layout}
		attach(s)
		return s.connect(ctx)
	}}, nil
}

// connect finishes setting up the store, and closes it if that fails.
func (s *store) connect(ctx context.Context) (_ driver.Driver, err error) {
	s.cluster, _ = s.client.(clusterClient)
	s.markers.store = s
	s.metadata = format.NewMetadataWriter(s.config.Owner)
	subscription := s.client.Subscribe(context.Background())
	s.subscriber.subscription = subscription
	defer func() {
		if err != nil {
			_ = s.Close(ctx)
		}
	}()
	_, err = tasks.Await(ctx, &s.tasks, func() (struct{}, error) {
		if err := s.preflight(ctx); err != nil {
			return struct{}{}, s.classifyAtOpen(err)
		}
		s.scripts = newScripts(s.layout, !s.config.NoGracePeriod)
		return struct{}{}, s.listen(ctx, subscription)
	})
	return s, err
}

func guarantees(quiet bool) driver.Guarantees {
	return driver.Guarantees{
		AcrossProcesses: true, AcrossMachines: true, Expiry: true, Fencing: true, Fair: true, Quiet: quiet, SurvivesReconnect: true,
		Readers: true, Permits: true, Inspection: true, ResultBytes: format.LargeResult,
	}
}

func (s *store) Info() driver.Info {
	info := driver.Info{
		TTL: s.config.TTL, Guarantees: guarantees(s.subscriber.listener != noListener),
		Results: s, Inspector: s, Tokens: s, Markers: &s.markers, MaxSequence: maxSequence,
	}
	if s.layout.clustered {
		info.MaxInFlight = 1 << 29 // each node's batcher bounds its own
	}
	return info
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
