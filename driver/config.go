package driver

import (
	"context"
	"log/slog"
	"net"
	"net/url"
	"time"
)

// An Opener checks a URL and the configuration, with no I/O. It refuses parameters that it does not know.
type Opener func(target URL, config Config) (*Connector, error)

// A Connector knows how to reach one store. It holds nothing that must be closed.
type Connector struct {
	// Guarantees is what the backend keeps on any server. A lazy Locker reports it until it has connected.
	Guarantees Guarantees
	// Connect makes a driver and proves that the store answers. Its errors say what to do, and
	// wrap [ErrUnavailable] if the store did not answer. ctx bounds this call only.
	// A lazy Locker calls it again after each failure.
	Connect func(ctx context.Context) (Driver, error)
}

// Config is a Locker's configuration, checked and with the defaults filled in.
type Config struct {
	// TTL is how long a hold outlives its last renewal.
	TTL time.Duration
	// Timeout is how long the core waits for one Try or Release.
	Timeout time.Duration
	// Prefix sets these locks apart from other data. If it is empty, names go
	// into the store as they are.
	Prefix string
	Owner  Owner
	// LockDelay, if positive, is the shortest grace period, and also applies to a store that looks new.
	LockDelay time.Duration
	// NoGracePeriod says that the core will not use [Markers], so a driver need not gather [Evidence].
	NoGracePeriod bool
	// Logger is never nil.
	Logger *slog.Logger
	// Dial must make every connection that an Opener's driver makes. The
	// conformance suite injects its faults there.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
	// InspectOnly says that the Locker will take no locks, so that connecting should create nothing in the store.
	InspectOnly bool
	// Settings holds the functions given to distlock.WithSetting. [Apply] runs them.
	Settings []any
}

// Apply changes a backend's own settings by each function that distlock.WithSetting was given for their type.
func Apply[T any](config Config, settings *T) {
	for _, setting := range config.Settings {
		if change, ours := setting.(func(*T)); ours {
			change(settings)
		}
	}
}

// Owner tells an operator who is behind a claim.
type Owner struct {
	Label string
	Host  string
	PID   int
}

// URL is a parsed lock URL.
type URL struct {
	// Scheme is in lower case.
	Scheme string
	// User is nil if the URL has no credentials.
	User *url.Userinfo
	// Hosts lists each "host" or "host:port".
	Hosts []string
	// Path is decoded, and is empty or starts with a slash.
	Path string
	// Params has lower-case keys, and no longer has ttl, prefix, connect and lock_delay.
	Params url.Values
}
