package memcachelock

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/dialer"
	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/tasks"
)

const (
	// clockError is how much too early an item may expire. The server's clock counts
	// whole seconds, and skips a second whenever its late ticks add up to one.
	clockError = 2 * time.Second
	minTTL     = 2 * time.Second

	keyLimit = 250
	// callLimit bounds the connections that acquire and release.
	callLimit = 16

	evictionCure = "run a server for locks alone, with --disable-evictions"
)

const (
	// renewers is how many connections one Renew uses at most. The client cannot pipeline.
	renewers = 8
	// renewalLimit bounds the connections of all renewals together. The core
	// overtakes a slow Renew with another, and has about three running by the time the first times out.
	renewalLimit = 3 * renewers
)

// A store is the driver of one Locker.
type store struct {
	client    *memcache.Client
	conns     *dialer.Set // nil if client is the user's
	prefix    string
	markerKey string // empty without a grace period
	metadata  format.MetadataWriter
	// lifetime is an item's expiry time in whole seconds, and ttl is the part of it that a holder can rely on.
	lifetime int32
	ttl      time.Duration

	// calls and renewals have a slot for each connection that may be in use.
	calls, renewals chan struct{}
	tasks           tasks.Group
}

var guarantees = driver.Guarantees{AcrossProcesses: true, AcrossMachines: true, Expiry: true, SurvivesReconnect: true}

func newConnector(config driver.Config, connect func(context.Context) (driver.Driver, error)) (*driver.Connector, error) {
	if config.TTL < minTTL {
		return nil, fmt.Errorf("a TTL of %v cannot be kept, because Memcached's clock may be off by %v: give %v or more", config.TTL, clockError, minTTL)
	}
	return &driver.Connector{Guarantees: guarantees, Connect: connect}, nil
}

func (s *store) start(ctx context.Context, config driver.Config) error {
	// Allowing for a waiter's poll interval, this is the longest lifetime that frees a dead holder's lock within TTL + 1.5 s.
	lifetime := (config.TTL + 1250*time.Millisecond).Truncate(time.Second)
	s.lifetime, s.ttl = int32(lifetime/time.Second), lifetime-clockError
	s.prefix, s.metadata = config.Prefix, format.NewMetadataWriter(config.Owner)
	if !config.NoGracePeriod {
		s.markerKey = fitKey(format.Escape(cmp.Or(s.prefix, "distlock")) + ":%marker")
	}
	s.calls, s.renewals = make(chan struct{}, callLimit), make(chan struct{}, renewalLimit)
	_, err := tasks.Await(ctx, &s.tasks, func() (struct{}, error) { return struct{}{}, s.client.Ping() })
	return s.classify(err)
}

func (s *store) Info() driver.Info {
	return driver.Info{TTL: s.ttl, Markers: markers{s}, Guarantees: guarantees}
}

func (s *store) NewClaim(request driver.Request) (driver.Claim, error) {
	key, err := s.key(request.Name)
	if err != nil {
		return nil, err
	}
	return &claim{store: s, key: key, value: request.ID + ":" + s.metadata.For(request), busy: make(chan struct{}, 1)}, nil
}

// key returns the key of a lock's item. It is a stored format.
func (s *store) key(name string) (string, error) {
	if s.prefix == "" {
		if len(name) > keyLimit || strings.ContainsFunc(name, func(r rune) bool { return r <= ' ' || r == 0x7f }) {
			return "", fmt.Errorf("%w: with an empty prefix, a name is a Memcached key: give at most %d bytes, with no space or control character", driver.ErrInvalidName, keyLimit)
		}
		return name, nil
	}
	return fitKey(format.Escape(s.prefix) + ":" + format.Escape(name)), nil
}

func fitKey(key string) string {
	if len(key) > keyLimit {
		return "distlock:%sha256:" + format.Digest(key) // No name collides with this, because escaped text never has "%s".
	}
	return key
}

// Renew does not wait behind acquisitions. It uses "cas", since "touch" would extend another claim's hold too.
func (s *store) Renew(ctx context.Context, claims []driver.Claim) []driver.Renewal {
	type answer struct {
		index int
		driver.Renewal
	}
	answers := make(chan answer, len(claims))
	for first := range min(renewers, len(claims)) {
		s.tasks.Go(func() {
			select {
			case s.renewals <- struct{}{}:
				defer func() { <-s.renewals }()
			case <-ctx.Done():
			}
			for i := first; i < len(claims) && ctx.Err() == nil; i += renewers {
				expires, err := claims[i].(*claim).extend(ctx, s.lifetime)
				answers <- answer{i, driver.Renewal{Expires: expires, Err: s.classify(err)}}
			}
		})
	}
	renewals := slices.Repeat([]driver.Renewal{{Err: driver.ErrUnavailable}}, len(claims))
	for range claims {
		select {
		case got := <-answers:
			renewals[got.index] = got.Renewal
		case <-ctx.Done():
			return renewals
		}
	}
	return renewals
}

// classify tells an outage from a refusal, and closes the idle connections if they should not be used again.
func (s *store) classify(err error) error {
	if err == nil || errors.Is(err, driver.ErrLost) {
		return err
	}
	// When one connection breaks or reaches another server, the next calls should connect afresh.
	// A context that ends, or an error reply, says nothing about the other connections.
	if s.conns != nil && !failure.IsContextError(err) && !strings.Contains(err.Error(), unexpectedReply) {
		_ = s.client.Close()
	}
	return classify(err)
}

func (s *store) Close(ctx context.Context) error {
	if s.conns != nil {
		s.conns.Close()
	}
	s.tasks.Close(ctx)
	return nil
}
