package etcdlock

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/tasks"
)

const (
	// revokeTimeout is short, so that Close has time for the rest of its work during an outage.
	revokeTimeout = 200 * time.Millisecond
	// memberCheckInterval is the shortest time between two checks of the member.
	memberCheckInterval = time.Second
)

var guarantees = driver.Guarantees{
	AcrossProcesses: true, AcrossMachines: true, Expiry: true, Fencing: true, Fair: true, Quiet: true, SurvivesReconnect: true,
	Readers: true, Permits: true, Inspection: true, ResultBytes: format.SmallResult,
}

// A store is the driver of one Locker.
type store struct {
	config      driver.Config
	client      *clientv3.Client
	closeClient func()
	// hangUp closes the client's connection, so that it dials again. It is nil
	// if the client is the user's, or has other endpoints to turn to.
	hangUp func()

	root      string // starts every key; empty if the prefix is empty
	reserved  string // starts the keys that belong to no lock name, such as results
	offsetKey string // see [tokens]
	ttl       time.Duration
	metadata  format.MetadataWriter

	life    context.Context // ends at Close
	endLife context.CancelFunc
	tasks   tasks.Group
	batcher tasks.Batcher[*transaction]
	leaser  leaser
	keys    keyPool
	history history

	resultLeases resultLeases

	// reconnects rises whenever the connection may have broken. A restore from a
	// snapshot may leave no trace in etcd's replies, but it always breaks the connection.
	reconnects     atomic.Int64
	renewals       atomic.Int32 // calls of Renew that are running
	checkingMember atomic.Bool
	watchStream    atomic.Int64 // identifies the gRPC stream that new watches use
	watchedHolders atomic.Int32
}

// connect calls closeClient if it fails. Otherwise Close calls it.
func connect(ctx context.Context, client *clientv3.Client, config driver.Config, closeClient, hangUp func()) (driver.Driver, error) {
	s := &store{
		config: config, client: client, closeClient: closeClient, hangUp: hangUp,
		reserved: "distlock-", ttl: config.TTL.Truncate(time.Second), metadata: format.NewMetadataWriter(config.Owner),
		keys: keyPool{inUse: map[string]bool{}}, history: history{logger: config.Logger, window: config.TTL},
	}
	if config.Prefix != "" {
		s.root = strings.TrimSuffix(config.Prefix, "/") + "/"
		s.reserved = s.root + "!"
	}
	s.offsetKey, s.resultLeases.mu = s.reserved+"offset", tasks.NewMutex()
	s.life, s.endLife = context.WithCancel(context.Background())
	s.leaser = leaser{store: s, refreshing: tasks.NewMutex(), idleStream: make(chan *keepAliveStream, 1)}
	s.batcher = tasks.Batcher[*transaction]{
		Send: s.send, Inline: true, Limit: batchLimit, OvertakeAfter: config.Timeout / 4, Tasks: &s.tasks,
	}
	if err := s.preflight(ctx); err != nil {
		_ = s.Close(ctx)
		return nil, err
	}
	if conn := client.ActiveConnection(); conn != nil {
		s.tasks.Go(func() {
			for conn.WaitForStateChange(s.life, conn.GetState()) {
				s.reconnects.Add(1)
			}
		})
	}
	return s, nil
}

// preflight checks that etcd answers, can keep the TTL, and lets this user write.
func (s *store) preflight(ctx context.Context) error {
	defer time.AfterFunc(memberCheckInterval, s.checkMember).Stop() // A member with no leader makes requests wait.
	current, err := s.leaser.fresh(ctx)
	if err != nil {
		return err
	}
	if _, err := s.roundTrip(ctx, nil, []clientv3.Op{clientv3.OpDelete(current.tombstone)}, nil); err != nil {
		return fmt.Errorf("%q: %w", current.tombstone, s.classify(err))
	}
	return nil
}

func (s *store) Info() driver.Info {
	return driver.Info{TTL: s.ttl, Results: results{s}, Inspector: inspector{s}, Tokens: tokens{s}, Markers: markers{s}, Guarantees: guarantees}
}

func (s *store) NewClaim(request driver.Request) (driver.Claim, error) {
	directory, err := s.directory(request)
	return &claim{store: s, directory: directory, metadata: s.metadata.For(request), mode: request.Mode, listener: request.Listener}, err
}

func (s *store) Close(ctx context.Context) error {
	s.endLife()
	if current := s.leaser.current.Load(); current != nil {
		bounded, cancel := context.WithTimeout(ctx, revokeTimeout)
		_, _ = s.client.Revoke(bounded, current.id) // If this fails, the lease expires.
		cancel()
	}
	s.closeClient()
	s.tasks.Close(ctx)
	return nil
}

// directory returns the prefix that the keys of all claims on a name share.
func (s *store) directory(request driver.Request) (string, error) {
	once := s.reserved + "once:"
	switch {
	case request.Once:
		return once + format.Escape(request.Name) + "/", nil
	case s.root != "":
		return s.root + format.Escape(request.Name) + "/", nil
	case strings.HasPrefix(request.Name, once):
		return "", fmt.Errorf("%w: keys that start with %q guard results", driver.ErrInvalidName, once)
	}
	return request.Name + "/", nil
}

// classify applies the error table, together with what the store knows about its client.
// After an outage, it starts a check of the member.
func (s *store) classify(err error) error {
	switch {
	case err == nil:
		return nil
	case s.life.Err() == nil && s.client.Ctx().Err() != nil:
		return errors.New("the etcd client is closed: close the Locker before its client")
	case errors.Is(err, rpctypes.ErrInvalidAuthToken) && s.client.Username == "":
		return fmt.Errorf("%w; give the client a Username and Password instead of a Token, "+
			"so that it can log in again", err)
	}
	err = classify(err)
	if errors.Is(err, driver.ErrUnavailable) && !errors.Is(err, context.Canceled) {
		s.checkMember()
	}
	return err
}

// checkMember is called when a request has failed or hangs. It hangs up on a member that has no
// leader or is a learner, because the endpoint's name may lead to another by now.
func (s *store) checkMember() {
	if s.hangUp == nil || !s.checkingMember.CompareAndSwap(false, true) {
		return
	}
	s.tasks.Go(func() {
		defer s.checkingMember.Store(false)
		ctx, cancel := context.WithTimeout(clientv3.WithRequireLeader(s.life), memberCheckInterval)
		defer cancel()
		// The client would retry a plain Get, and hide the answer.
		_, err := s.client.Txn(ctx).Then(clientv3.OpGet(s.reserved)).Commit()
		if errors.Is(err, rpctypes.ErrNoLeader) || isFromLearner(err) {
			s.hangUp()
		}
		<-ctx.Done()
	})
}
