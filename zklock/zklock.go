// Package zklock keeps locks in ZooKeeper 3.6 or later.
//
// Importing it registers the schemes zk and zookeeper, and zks for TLS. See docs/zookeeper.md.
package zklock

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math"
	"path"
	"regexp"
	"strings"

	"github.com/go-zookeeper/zk"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/tasks"
)

// Config says how to reach an ensemble.
type Config struct {
	// Servers lists each "host" or "host:port".
	Servers []string
	// Chroot is the path under which all nodes are created.
	Chroot string
	// Username and Password are for digest authentication.
	Username, Password string
	// CreatorOnly gives only that user access to new nodes. By default they are open to everyone.
	CreatorOnly bool
	// TLS, if set, secures the connection.
	TLS *tls.Config
	// Marker is the text before the number in a node's name. It decides which other
	// libraries see these locks. The default is "lock-".
	Marker string
	// MaxPathBytes caps the total length of the paths of the Locker's nodes. The
	// default is 1,000,000. ZooKeeper ends a session with one transaction that lists
	// those paths, and a transaction larger than jute.maxbuffer stops the ensemble.
	MaxPathBytes int
}

// New returns a Locker with a connection of its own. It cannot use a *zk.Conn of
// yours, because that does not tell which session timeout the server granted.
func New(ctx context.Context, ensemble Config, options ...distlock.Option) (*distlock.Locker, error) {
	return distlock.New(ctx, ensemble.open, options...)
}

// minPathBytes has room for the path of the longest name.
const minPathBytes = 10000

var (
	markerPattern = regexp.MustCompile(`^[A-Za-z_-]+$`)
	// pathPattern has the characters that ZooKeeper allows in a path.
	pathPattern = regexp.MustCompile(`^[ -~\x{A0}-\x{D7FF}\x{F900}-\x{FFEF}]*$`)
)

func (ensemble Config) open(config driver.Config) (*driver.Connector, error) {
	ensemble.Marker, ensemble.MaxPathBytes = cmp.Or(ensemble.Marker, "lock-"), cmp.Or(ensemble.MaxPathBytes, 1000000)
	root := strings.TrimSuffix(path.Join("/", ensemble.Chroot, config.Prefix), "/")
	switch {
	case ensemble.MaxPathBytes < minPathBytes:
		return nil, fmt.Errorf("MaxPathBytes is %d: give %d or more", ensemble.MaxPathBytes, minPathBytes)
	case !markerPattern.MatchString(ensemble.Marker):
		return nil, fmt.Errorf("the marker %q must have only letters, - and _", ensemble.Marker)
	case !pathPattern.MatchString(root):
		return nil, fmt.Errorf("ZooKeeper cannot hold the path %q: "+
			"keep the chroot and the prefix to printable characters", root)
	case (ensemble.Username == "") != (ensemble.Password == ""), ensemble.CreatorOnly && ensemble.Username == "":
		return nil, errors.New("ZooKeeper needs both a user and a password for this: write USER:PASSWORD@")
	}
	return &driver.Connector{Guarantees: guarantees, Connect: func(ctx context.Context) (driver.Driver, error) {
		return ensemble.connect(ctx, root, config)
	}}, nil
}

func (ensemble Config) connect(ctx context.Context, root string, config driver.Config) (driver.Driver, error) {
	s := &store{
		root: root, verbatim: config.Prefix == "", marker: ensemble.Marker,
		acl: zk.WorldACL(zk.PermAll), metadata: format.NewMetadataWriter(config.Owner),
	}
	s.paths.Limit = ensemble.MaxPathBytes
	if ensemble.CreatorOnly {
		s.acl = zk.AuthACL(zk.PermAll)
	}
	var err error
	if s.connection, err = dial(ctx, ensemble, config); err != nil {
		return nil, err
	}
	s.setsParents.Store(!s.verbatim)
	s.updates = tasks.Batcher[*update]{
		Send: s.sendUpdates, Inline: true, Limit: min(maxBatchedUpdates, s.paths.Limit/maxBatchedBytes), Tasks: &s.tasks,
	}
	s.offsetNode, s.graceMarker = watched{store: s, node: s.root + "/!tokens"}, watched{store: s, node: s.root + "/!marker"}
	s.noGracePeriod = config.NoGracePeriod
	s.connectAgain = func(ctx context.Context) (driver.Driver, error) { return ensemble.connect(ctx, root, config) }
	s.sharedRaise = tasks.Shared(s.ctx, &s.tasks, math.MaxInt, config.Timeout, s.sendRaises)
	if err := s.preflight(ctx, ensemble, config); err != nil {
		_ = s.Close(ctx)
		return nil, err
	}
	return s, nil
}
