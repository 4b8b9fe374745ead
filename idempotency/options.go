package idempotency

import (
	"cmp"
	"fmt"
	"log/slog"
	"net/http"
	"time"
)

// An Option configures [Middleware].
type Option func(*config)

type config struct {
	keep         time.Duration
	keepIf       func(int, http.Header) bool
	keyRequired  bool
	requestBytes int64
	caller       func(*http.Request) string
	logger       *slog.Logger
}

// WithKeep sets how long a response is replayed; the default is 24 hours.
// After that the same key runs the handler again.
func WithKeep(keep time.Duration) Option {
	return func(c *config) { c.keep = keep }
}

// WithKeepIf stores a response only if keep returns true for its status and header. Any
// other response is sent and leaves the key free, so a repeat runs the handler again.
// Return false only where that is harmless.
//
// By default every response is stored, except one that says that nothing was done and invites
// a retry: 401, 408, 425, 429, and a 503 with Retry-After. keep replaces that rule.
func WithKeepIf(keep func(status int, header http.Header) bool) Option {
	return func(c *config) { c.keepIf = keep }
}

// WithKeyRequired answers 400 to a POST or PATCH that has no key. By default it passes through.
func WithKeyRequired() Option {
	return func(c *config) { c.keyRequired = true }
}

// WithMaxRequestBytes limits the body of a request that has a key, since that body is read
// into memory. The default is 1 MiB, and a larger body gets 413.
func WithMaxRequestBytes(limit int64) Option {
	return func(c *config) { c.requestBytes = limit }
}

// WithCaller gives each caller its own set of keys, which stay valid when its credentials
// change. identify must return a stable identity that has been authenticated, such as an
// account's id, because a replay skips the handler's own checks.
//
// Without this option, or when identify returns "", all callers share one set of keys, and a
// key is bound to the request's credentials, host name and client certificate, and to the
// headers that name a user or a tenant. docs/idempotency.md has the rule.
func WithCaller(identify func(*http.Request) string) Option {
	return func(c *config) { c.caller = identify }
}

// WithLogger receives the store's errors, which clients are not shown. Without it nothing is printed.
func WithLogger(logger *slog.Logger) Option {
	return func(c *config) { c.logger = logger }
}

func newConfig(options []Option) config {
	c := config{keep: 24 * time.Hour, requestBytes: 1 << 20}
	for _, option := range options {
		option(&c)
	}
	if c.caller == nil {
		c.caller = func(*http.Request) string { return "" }
	}
	c.logger = cmp.Or(c.logger, slog.New(slog.DiscardHandler))
	switch {
	case c.keep < time.Millisecond:
		panic(fmt.Errorf("idempotency: WithKeep(%v) leaves no time for a repeat: give a positive time, with its unit", c.keep))
	case c.requestBytes <= 0:
		panic(fmt.Errorf("idempotency: WithMaxRequestBytes(%d) leaves no room for a body: give a positive limit", c.requestBytes))
	}
	return c
}

// keeps reports whether to store a response, which was sent with that header.
func (c config) keeps(r response, header http.Header) bool {
	if c.keepIf != nil {
		return c.keepIf(r.status, header)
	}
	switch r.status {
	case http.StatusUnauthorized, http.StatusRequestTimeout, http.StatusTooEarly, http.StatusTooManyRequests:
		return false
	case http.StatusServiceUnavailable: // http.TimeoutHandler sends a bare one while the work goes on
		return !r.header.adds("Retry-After")
	}
	return true
}
