package driver

import (
	"context"
	"log/slog"
	"net"
	"net/url"
	"time"
)

// A Connector makes a driver and proves that the store answers. Its errors say
// what to do, and wrap [ErrUnavailable] if the store did not answer. ctx bounds
// this call only.
type Connector func(ctx context.Context, config Config) (Driver, error)

// An Opener is a [Connector] for a URL. It refuses parameters that it does not know.
type Opener func(ctx context.Context, target URL, config Config) (Driver, error)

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
	// Offline asks a Connector only to check its URL and settings, with no I/O. The
	// core reads the Guarantees of the driver that it returns, which must hold on any
	// server, and closes it. A Connector may ignore this and connect as usual.
	Offline bool
	// Settings holds backends' own options. A driver ignores those of others.
	Settings []Setting
}

// A Setting is an option that only one backend understands.
type Setting interface {
	// Backend names the package that defines it.
	Backend() string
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
