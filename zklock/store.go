package zklock

import (
	"context"
	"errors"
	"fmt"
	"path"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-zookeeper/zk"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/tasks"
	"github.com/distlock/distlock/internal/turn"
)

// watchWorkers is how many watches a renewal sets at once.
const watchWorkers = 16

var guarantees = driver.Guarantees{
	AcrossProcesses: true, AcrossMachines: true, Expiry: true, Fencing: true, Fair: true, Quiet: true, SurvivesReconnect: true,
	Readers: true, Permits: true, Inspection: true, ResultBytes: format.SmallResult,
}

// A store is the driver of one Locker.
type store struct {
	*connection
	// root is the parent of the locks, with no slash at its end.
	root string
	// verbatim is set if the prefix is empty. A name is then a path, and is not escaped.
	verbatim bool
	marker   string
	acl      []zk.ACL
	metadata format.MetadataWriter
	parents  recentParents
	// setsParents is false if the parents may be others' nodes, or the user lacks the right to set their data.
	setsParents             atomic.Bool
	updates                 tasks.Batcher[*update]
	offsetNode, graceMarker watched
	// visited reports that another session has read the marker last, so the zxid of this one is out of date.
	visited       atomic.Bool
	noGracePeriod bool
	// connectAgain opens another store like this one.
	connectAgain func(context.Context) (driver.Driver, error)
	// sharedRaise serves all of a Locker's raises with one write, because separate ones would conflict.
	sharedRaise  func(context.Context, raise) (struct{}, error)
	paths        tasks.Quota // counts the bytes of the paths of the Locker's nodes
	knownHolders sync.Map    // the path of a node to its driver.Claimant
	holdersAdded atomic.Int64
	// ttl is how long the session can be relied on after a write was sent.
	ttl time.Duration
}

// preflight logs in, and checks that the ensemble can keep the TTL and lets this user take a lock.
func (s *store) preflight(ctx context.Context, ensemble Config, config driver.Config) error {
	err := s.do(ctx, func(*session) error {
		if ensemble.Username == "" {
			return nil
		}
		return s.client.AddAuth("digest", []byte(ensemble.Username+":"+ensemble.Password))
	})
	if err != nil {
		return err
	}
	if err := s.checkTimeout(); err != nil {
		return err
	}
	s.mu.Lock()
	granted := s.firstTimeout
	s.mu.Unlock()
	if granted < config.TTL.Truncate(time.Millisecond) {
		config.Logger.Warn("distlock: ZooKeeper granted a shorter session than the TTL; raise its maxSessionTimeout for more",
			"asked", config.TTL, "granted", granted)
	}
	s.ttl = reliable(granted)
	if s.verbatim {
		return s.do(ctx, s.barrier) // The user's rights may start anywhere below, so no lock is tried.
	}
	// No lock's name can collide with this one, because "!" is always escaped.
	c := s.newClaim(s.root+"/!probe", driver.Request{ID: fmt.Sprintf("%032x", uint64(s.client.SessionID()))})
	if _, err = c.Try(ctx, false); err != nil {
		return err
	}
	return c.Release(ctx)
}

func (s *store) Info() driver.Info {
	return driver.Info{TTL: s.ttl, Results: results{s}, Inspector: inspector{s}, Tokens: tokens{s}, Markers: markers{s}, Guarantees: guarantees}
}

func (s *store) NewClaim(request driver.Request) (driver.Claim, error) {
	parent, err := s.parent(request)
	return s.newClaim(parent, request), err
}

func (s *store) newClaim(parent string, request driver.Request) *claim {
	return &claim{
		store: s, parent: parent, namePrefix: s.namePrefix(request), mode: request.Mode,
		metadata: s.metadata.For(request), listener: request.Listener, busy: tasks.NewMutex(),
	}
}

// parent returns the path under which the claims on a name queue.
func (s *store) parent(request driver.Request) (string, error) {
	switch name := request.Name; {
	case request.Once:
		return s.root + "/!once:" + format.Escape(name), nil
	case !s.verbatim:
		return s.root + "/" + format.Escape(name), nil
	case name == "/" || name != path.Join("/", name):
		return "", classify(zk.ErrInvalidPath)
	case strings.HasPrefix(name, "/!"):
		return "", fmt.Errorf("%w: paths that start with /! are taken by results and tokens", driver.ErrInvalidName)
	}
	return s.root + request.Name, nil
}

// namePrefix returns a node's name without its number. Other libraries take a claim of any mode for an exclusive one.
func (s *store) namePrefix(request driver.Request) string {
	if request.Shared {
		return "_c_" + request.ID + "-" + turn.Tag(request.Mode) + "." + s.marker
	}
	return "_c_" + request.ID + "-" + s.marker
}

func (s *store) resultsNode() string { return s.root + "/!results" }

// makeParent creates node and its missing ancestors. They are containers, which the
// server removes when they are empty, except for the nodes under which results are kept.
func (s *store) makeParent(node string) error {
	create, flags := s.client.CreateContainer, int32(zk.FlagContainer)
	if strings.HasPrefix(node, s.resultsNode()) {
		create, flags = s.client.Create, zk.FlagPersistent
	}
	_, err := create(node, nil, flags, s.acl)
	if errors.Is(err, zk.ErrNoNode) {
		if err = s.makeParent(path.Dir(node)); err == nil {
			_, err = create(node, nil, flags, s.acl)
		}
	}
	if errors.Is(err, zk.ErrNodeExists) {
		return nil
	} else if err != nil {
		return fmt.Errorf("create %q: %w", node, err)
	}
	return nil
}

// Renew costs one request however many locks are held. Each holder watches its own
// node, so the event of a deletion would arrive before the barrier's reply.
func (s *store) Renew(ctx context.Context, claims []driver.Claim) []driver.Renewal {
	disconnect := s.disconnectFunc()
	_, online := s.state()
	err := s.do(ctx, s.barrier)
	if errors.Is(err, context.DeadlineExceeded) {
		select {
		case <-online:
			disconnect() // The client would wait for this server longer than the holds have left.
		default:
		}
	}
	if err == nil {
		_ = s.do(ctx, func(*session) error { s.watchHolders(ctx, claims); return nil }) // A failure shows below, as a watch that is not armed.
	}

	renewals := make([]driver.Renewal, len(claims))
	for i, stored := range claims {
		c := stored.(*claim)
		renewals[i].Expires = s.expires(c.session)
		switch {
		case renewals[i].Expires.IsZero() || c.gone.Load():
			renewals[i].Err = driver.ErrLost
		case err != nil:
			renewals[i].Err = err
		case !s.watches.isArmed(c.node):
			renewals[i].Err = driver.ErrUnavailable
		}
	}
	return renewals
}

// watchHolders arms a watch on each node that has none. It first adds the grant to the node's metadata, which fires the watch.
func (s *store) watchHolders(ctx context.Context, claims []driver.Claim) {
	var taken atomic.Int64
	var workers sync.WaitGroup
	for range min(len(claims), watchWorkers) {
		workers.Go(func() {
			for i := taken.Add(1); i <= int64(len(claims)) && ctx.Err() == nil; i = taken.Add(1) {
				c := claims[i-1].(*claim)
				if metadata, due := c.hold.Take(c.metadata); due {
					_, _ = s.client.Set(c.node, []byte(metadata), -1) // Only inspection needs it.
				}
				if err := s.watches.add(s.client, c.node, c.listener); err != nil {
					s.watches.remove(c.node, c.listener)
					c.gone.CompareAndSwap(false, errors.Is(err, zk.ErrNoNode))
				}
			}
		})
	}
	workers.Wait()
}
