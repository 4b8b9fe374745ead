package distlock

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/grace"
	"github.com/distlock/distlock/internal/lazy"
	"github.com/distlock/distlock/internal/lockurl"
	"github.com/distlock/distlock/internal/tasks"
)

const modulePath = "github.com/distlock/distlock"

// schemePackages lets Open name the import that a program lacks.
var schemePackages = map[string]string{
	"mem": "memlock", "file": "filelock",
	"redis": "redislock", "redis+cluster": "redislock", "redis+sentinel": "redislock",
	"rediss": "redislock", "rediss+cluster": "redislock", "rediss+sentinel": "redislock",
	"valkey": "redislock", "valkey+cluster": "redislock", "valkey+sentinel": "redislock",
	"valkeys": "redislock", "valkeys+cluster": "redislock", "valkeys+sentinel": "redislock",
	"redis+quorum": "redislock", "rediss+quorum": "redislock", "valkey+quorum": "redislock", "valkeys+quorum": "redislock",
	"etcd": "etcdlock", "etcds": "etcdlock",
	"zk": "zklock", "zookeeper": "zklock", "zks": "zklock",
	"postgres": "pglock", "postgresql": "pglock",
	"mysql": "mysqllock", "mariadb": "mysqllock", "memcached": "memcachelock", "memcache": "memcachelock",
}

var registry = struct {
	sync.Mutex
	openers map[string]driver.Opener
}{openers: map[string]driver.Opener{}}

// Register makes a URL scheme known to [Open]. Backends call it from init. It
// panics if the scheme is taken.
func Register(scheme string, open driver.Opener) {
	scheme = strings.ToLower(scheme)
	registry.Lock()
	defer registry.Unlock()
	if registry.openers[scheme] != nil {
		panic("distlock: scheme " + scheme + " is registered twice")
	}
	registry.openers[scheme] = open
}

func findOpener(scheme string) (driver.Opener, error) {
	registry.Lock()
	defer registry.Unlock()
	if open := registry.openers[scheme]; open != nil {
		return open, nil
	}
	known := slices.AppendSeq(slices.Collect(maps.Keys(schemePackages)), maps.Keys(registry.openers))
	slices.Sort(known)
	list := strings.Join(slices.Compact(known), ", ")
	if pkg, ours := schemePackages[scheme]; ours {
		return nil, fmt.Errorf("the backend for %s:// is not linked in: add import _ %q (known schemes: %s)", scheme,
			modulePath+"/"+pkg, list)
	}
	return nil, fmt.Errorf("unknown scheme %q: use one of %s, and import its backend or %q", scheme, list, modulePath+"/all")
}

// Open returns a Locker for the store that url names, once that store has
// answered. It gives up after 10 s, or when ctx ends; ctx has no effect later.
// The first Open of a prefix takes about 2 s; see [WithLockDelay].
// Every URL takes the parameters ttl, prefix, connect and lock_delay.
//
// "OLD -> NEW" is a [Move] between two URLs. The options then apply to both.
func Open(ctx context.Context, url string, options ...Option) (*Locker, error) {
	if sides := lockurl.SplitMove(url); len(sides) > 1 {
		return openMove(ctx, sides, options)
	}
	target, err := lockurl.Parse(url)
	if err != nil {
		return nil, openError(err)
	}
	open, err := findOpener(target.Scheme)
	if err != nil {
		return nil, openError(redact(url, err))
	}
	fromURL, err := takeOptions(target)
	if err != nil {
		return nil, openError(redact(url, err))
	}
	return New(ctx, func(config driver.Config) (*driver.Connector, error) {
		connector, err := open(target, config)
		if err != nil {
			return nil, redact(url, err)
		}
		return &driver.Connector{Guarantees: connector.Guarantees, Connect: func(ctx context.Context) (driver.Driver, error) {
			store, err := connector.Connect(ctx)
			return store, redact(url, err)
		}}, nil
	}, append(fromURL, options...)...)
}

// takeOptions removes the parameters that every URL takes.
func takeOptions(target driver.URL) (options []Option, err error) {
	for key, option := range map[string]func(time.Duration) Option{"ttl": WithTTL, "lock_delay": WithLockDelay} {
		if text, given := lockurl.Take(target.Params, key); given {
			duration, err := lockurl.ParseDuration(text)
			if err != nil {
				return nil, fmt.Errorf("%s: %w", key, err)
			}
			options = append(options, option(duration))
		}
	}
	if prefix, given := lockurl.Take(target.Params, "prefix"); given {
		options = append(options, WithPrefix(prefix))
	}
	when, err := lockurl.TakeChoice(target.Params, "connect", "eager", "lazy")
	if when == "lazy" {
		options = append(options, WithLazyConnect())
	}
	return options, err
}

// New is [Open] for a backend's own constructor, which has a client instead of a URL. Like a
// [driver.Opener], open does no I/O.
func New(ctx context.Context, open func(driver.Config) (*driver.Connector, error), options ...Option) (*Locker, error) {
	config, err := newConfig(options)
	if err = cmp.Or(err, ctx.Err()); err != nil {
		return nil, openError(err)
	}
	connector, err := open(config.Config)
	if err != nil {
		return nil, openError(err)
	}
	connect := func(ctx context.Context) (*lazy.Store, error) { return connectWithin(ctx, connector, config.Config) }
	if config.lazy {
		return newLocker(lazy.New(connect), connector.Guarantees, config), nil
	}
	store, err := connect(ctx)
	if err != nil {
		return nil, openError(err)
	}
	return newLocker(lazy.Connected(store), store.Guarantees, config), nil
}

func connectWithin(ctx context.Context, connector *driver.Connector, config driver.Config) (*lazy.Store, error) {
	bounded, cancel := context.WithTimeout(ctx, lazy.ConnectTimeout)
	defer cancel()
	store, err := connector.Connect(bounded)
	if err == nil {
		info := store.Info()
		info.Guarantees.Inspection = info.Inspector != nil
		if err := checkInfo(info); err != nil {
			return nil, errors.Join(err, store.Close(bounded))
		}
		var guarded *lazy.Store
		if guarded, err = grace.Protect(bounded, &lazy.Store{Driver: store, Info: info}, config, nil); err == nil {
			return guarded, nil
		}
	}
	if tasks.Ended(bounded) {
		err = failure.AsOutage(err)
	}
	if tasks.Ended(ctx) && !errors.Is(err, ctx.Err()) {
		err = fmt.Errorf("%w: %w", ctx.Err(), err)
	}
	if errors.Is(err, ErrUnavailable) {
		err = fmt.Errorf("%w; check the host and port, that the server is running, and whether it expects TLS", err)
	}
	return nil, err
}

// checkInfo refuses a driver that promises what it does not provide.
func checkInfo(info driver.Info) error {
	switch {
	case info.Guarantees.ResultBytes > 0 && info.Results == nil:
		return errors.New("the driver's Info has Guarantees.ResultBytes, but no Results")
	case info.TTL < 0 || info.Guarantees.Expiry && info.TTL == 0:
		return fmt.Errorf("the driver's Info has a TTL of %v, and holds that expire need a positive one", info.TTL)
	}
	return nil
}

func openError(err error) error { return fmt.Errorf("distlock: open: %w", err) }

// redact hides the text of an error that may quote a password from url.
func redact(url string, err error) error {
	if err != nil && lockurl.MayShowPassword(url, err.Error()) {
		return redactedError{err}
	}
	return err
}

// A redactedError matches the same errors as its cause, but leaves out the cause's text.
type redactedError struct{ cause error }

func (e redactedError) Is(target error) bool { return errors.Is(e.cause, target) }

func (redactedError) Error() string {
	return "the cause is not shown, because it may quote part of a password: " +
		"write SCHEME://USER:PASSWORD@HOST or make password= the last parameter, " +
		"check the spelling of the parameters, and percent-encode special characters (@ is %40, / is %2F, & is %26)"
}
