package distlock

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/memo"
)

const (
	defaultTTL    = 30 * time.Second
	minTTL        = 100 * time.Millisecond
	maxTTL        = 24 * time.Hour
	defaultPrefix = "distlock"
	maxLabelBytes = 256
)

// An Option configures a [Locker]. It overrides the URL's parameter of the same meaning.
type Option func(*lockerConfig)

// A lockerConfig is what the driver is told, and what only the core needs.
type lockerConfig struct {
	driver.Config
	lazy  bool
	hooks []func(context.Context, Event)
}

// WithTTL sets how long a lock outlives a holder that has crashed or is cut
// off: 100 ms to 24 h, and 30 s by default. It does not limit a healthy holder.
func WithTTL(ttl time.Duration) Option {
	return func(config *lockerConfig) { config.TTL = ttl }
}

// WithPrefix sets these locks apart from other data in the store; the default
// is "distlock". An empty prefix puts names in as they are, for sharing locks
// with other libraries.
func WithPrefix(prefix string) Option {
	return func(config *lockerConfig) { config.Prefix = prefix }
}

// WithLockDelay sets the grace period, like lock_delay in the URL. By default, a store that may have
// lost holds grants nothing for the longest TTL in use. A positive delay, which must cover the TTL, is
// the least that it waits, and also applies to a store that looks new. 0 turns the grace period off.
func WithLockDelay(delay time.Duration) Option {
	return func(config *lockerConfig) { config.LockDelay, config.NoGracePeriod = delay, delay == 0 }
}

// WithOwner labels this Locker's locks for whoever looks into the store. The
// default is the host and the process id. It has no bearing on who may unlock.
func WithOwner(label string) Option {
	return func(config *lockerConfig) { config.Owner.Label = label }
}

// WithLazyConnect lets [Open] succeed while the store is down, like connect=lazy
// in the URL. Open then only checks the URL and the options. The first call that
// needs the store connects, and reports any error that Open would have.
func WithLazyConnect() Option {
	return func(config *lockerConfig) { config.lazy = true }
}

// WithLogger receives warnings, such as those about lost locks and outages. Without it nothing is printed.
func WithLogger(logger *slog.Logger) Option {
	return func(config *lockerConfig) { config.Logger = logger }
}

// WithSetting is for those who write a backend, and makes an option of its own. The backend gets
// the change by calling [driver.Apply] on its settings, of type T. If T is [driver.Config], the core applies it.
func WithSetting[T any](change func(*T)) Option {
	return func(config *lockerConfig) { config.Settings = append(config.Settings, change) }
}

func newConfig(options []Option) (lockerConfig, error) {
	host, _ := os.Hostname() // only a label: an empty one will do
	config := lockerConfig{Config: driver.Config{
		TTL:    defaultTTL,
		Prefix: defaultPrefix,
		Owner:  driver.Owner{Label: fmt.Sprintf("%s:%d", host, os.Getpid()), Host: host, PID: os.Getpid()},
		Dial:   new(net.Dialer).DialContext,
	}}
	for _, option := range options {
		option(&config)
	}
	driver.Apply(config.Config, &config.Config)
	if config.Logger == nil {
		config.Logger = slog.New(slog.DiscardHandler)
	}
	config.Timeout = min(max(config.TTL/2, time.Second), 5*time.Second)
	switch {
	case config.TTL < minTTL || config.TTL > maxTTL:
		return config, fmt.Errorf("a TTL of %v cannot be kept: choose one from %v to %v, with its unit", config.TTL,
			minTTL, maxTTL)
	case config.LockDelay != 0 && config.LockDelay < config.TTL:
		return config, fmt.Errorf("a lock_delay of %v ends before a holder with a TTL of %v is told of its loss: "+
			"give the longest TTL in use, or 0s for no delay", config.LockDelay, config.TTL)
	case len(config.Prefix) > maxLabelBytes || len(config.Owner.Label) > maxLabelBytes:
		return config, errors.New("the prefix or the owner label is too long: keep each within 256 bytes")
	}
	return config, nil
}

// A LockOption configures the acquisitions of one lock.
type LockOption func(*lockConfig)

// keyRequest is an alias so that the embedded field is not exported.
type keyRequest = memo.Request

type lockConfig struct {
	keyRequest
	try      bool
	wait     time.Duration // 0 for no limit
	maxHold  time.Duration // 0 for no limit
	label    string
	internal bool // the lock is the library's own, so hooks are not told of it
	err      error
}

// WithWait bounds the wait alone, so that the context may live on. When it is
// over, the error is [ErrLocked] if a holder was in the way and
// [ErrUnavailable] if the store was not answering. A wait of zero or less makes
// one attempt, like TryLock.
func WithWait(wait time.Duration) LockOption {
	return func(config *lockConfig) { config.wait, config.try = max(wait, 0), wait <= 0 }
}

// WithMaxHold guards against a holder that hangs. After limit the lease's
// context ends with [ErrLost]; the lock is released at Unlock, or one TTL later.
func WithMaxHold(limit time.Duration) LockOption {
	return func(config *lockConfig) {
		config.maxHold = limit
		if limit <= 0 {
			config.err = fmt.Errorf("WithMaxHold(%v) leaves no time to hold the lock: give a positive limit, "+
				"or leave the option out", limit)
		}
	}
}

// WithLabel sets what [Claimant.Owner] shows for this lock, in place of the label
// from [WithOwner]. A leader can put its address there. It is text of at most 256 bytes.
func WithLabel(label string) LockOption {
	return func(config *lockConfig) {
		config.label = label
		if len(label) > maxLabelBytes {
			config.err = fmt.Errorf("the label has %d bytes: keep it within %d", len(label), maxLabelBytes)
		}
	}
}

func asInternal(config *lockConfig) { config.internal = true }
