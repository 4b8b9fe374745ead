package redislock

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/dialer"
	"github.com/distlock/distlock/internal/lockurl"
)

var parameterPattern = regexp.MustCompile(`^[a-z_]+$`)

func init() {
	for _, scheme := range []string{"redis", "rediss", "valkey", "valkeys"} {
		distlock.Register(scheme, opener((*redisURL).single))
		distlock.Register(scheme+"+cluster", opener((*redisURL).cluster))
		distlock.Register(scheme+"+sentinel", opener((*redisURL).sentinel))
		distlock.Register(scheme+"+quorum", openQuorum)
	}
}

// A redisURL is a URL whose credentials and TLS settings have been taken out and parsed.
type redisURL struct {
	driver.URL
	username, password string
	tls                *tls.Config
}

func opener(attach func(*redisURL, *store) error) driver.Opener {
	return func(ctx context.Context, target driver.URL, config driver.Config) (driver.Driver, error) {
		return openStore(ctx, target, attach, &store{config: config})
	}
}

func openStore(ctx context.Context, target driver.URL, attach func(*redisURL, *store) error, s *store) (driver.Driver, error) {
	s.conns = dialer.New(s.config.Dial)
	a := &redisURL{URL: target}
	if err := a.takeCommon(s); err != nil {
		return nil, err
	}
	if err := attach(a, s); err != nil {
		return nil, err
	}
	return s.connect(ctx)
}

func (a *redisURL) takeCommon(s *store) (err error) {
	if _, hasPassword := a.User.Password(); a.User != nil && !hasPassword && !a.Params.Has("password") {
		a.User = url.UserPassword("", a.User.Username()) // as redis-cli reads redis://PASSWORD@HOST
	}
	a.username, a.password = lockurl.TakeCredentials(a.URL)
	a.Hosts = append(a.Hosts, a.Params["addr"]...)
	a.Params.Del("addr")
	product, _, _ := strings.Cut(a.Scheme, "+")
	secure := product == "rediss" || product == "valkeys"
	if a.tls, err = lockurl.TakeTLS(a.Params, secure, strings.Replace(a.Scheme, product, product+"s", 1)); err != nil {
		return err
	}
	if a.tls != nil {
		skip, err := lockurl.TakeChoice(a.Params, "skip_verify", "false", "true")
		if err != nil {
			return err
		}
		a.tls.InsecureSkipVerify = skip == "true"
	}
	return lockurl.TakeCount(a.Params, "replicas", 0, &s.replicas)
}

// parseClientOptions gives go-redis the parameters that are its own. Its errors
// are not passed on, because they quote values, which could be part of a mistyped password.
func parseClientOptions[T any](params url.Values, parse func(string) (T, error)) (T, error) {
	options, err := parse("redis://localhost?" + params.Encode())
	if err == nil {
		return options, nil
	}
	culprit := "a parameter"
	for key, values := range params {
		if _, err := parse("redis://localhost?" + url.Values{key: values}.Encode()); err != nil && parameterPattern.MatchString(key) {
			culprit = "the parameter " + key
		}
	}
	return options, fmt.Errorf("%s is unknown or has an invalid value; the URL takes ttl, prefix, connect, replicas, lock_delay, %s and go-redis's own parameters",
		culprit, strings.Join(lockurl.TLSParams, ", "))
}

func (a *redisURL) single(s *store) error {
	if len(a.Hosts) > 1 {
		return errors.New("redis:// takes one host: for several, use redis+cluster://, redis+sentinel:// or redis+quorum://")
	}
	return a.attachServer(s, lockurl.Addresses(a.Hosts, "6379")[0], a.Path, func(dial dialer.Func) dialer.Func { return dial })
}

// attachServer gives s its clients of a single server. find wraps their dialers, and may choose another address for each connection.
func (a *redisURL) attachServer(s *store, server, database string, find func(dialer.Func) dialer.Func) error {
	options, err := parseClientOptions(a.Params, redis.ParseURL)
	if err != nil {
		return err
	}
	number, err := strconv.Atoi(cmp.Or(strings.Trim(database, "/"), "0"))
	if err != nil || number < 0 {
		return errors.New("the URL's path is not a database number: write it like redis://HOST/0, and put parameters after a ?")
	}
	if a.Params.Get("db") == "" {
		options.DB = number
	}
	options.Addr, options.Username, options.Password = server, a.username, a.password
	options.AuthEmptyPassword, options.OnConnect = true, s.onConnect
	s.inlineConns = dialer.New(s.conns.Dial)
	s.inline = redis.NewClient(withoutRetries(*options, find(dialer.WithTLS(s.inlineConns.Dial, a.tls))))
	s.client = redis.NewClient(withoutRetries(*options, find(dialer.WithTLS(s.conns.Dial, a.tls))))
	s.closers = append(s.closers, s.inline.Close, s.client.Close)
	return nil
}

// withoutRetries returns options under which the core, and not go-redis, decides on retries and deadlines.
func withoutRetries(options redis.Options, dial dialer.Func) *redis.Options {
	options.Dialer, options.MaxRetries, options.ContextTimeoutEnabled = deferDialErrors(dial), -1, true
	options.MaintNotificationsConfig = &maintnotifications.Config{Mode: maintnotifications.ModeDisabled}
	return &options
}

func (a *redisURL) cluster(s *store) error {
	if database := strings.Trim(a.Path, "/"); database != "" && database != "0" {
		return errors.New("only database 0 is supported in a Cluster: leave the path out")
	}
	options, err := parseClientOptions(a.Params, redis.ParseClusterURL)
	if err != nil {
		return err
	}
	options.Addrs, options.Username, options.Password = lockurl.Addresses(a.Hosts, "6379"), a.username, a.password
	options.AuthEmptyPassword, options.OnConnect = true, s.onConnect
	// Otherwise a node that hangs would delay the lookup of the node that replaces it.
	options.ReadTimeout = cmp.Or(options.ReadTimeout, s.config.Timeout)
	options.ContextTimeoutEnabled = true
	options.MaintNotificationsConfig = &maintnotifications.Config{Mode: maintnotifications.ModeDisabled}
	options.Dialer = deferDialErrors(dialer.WithTLS(s.conns.Dial, a.tls))
	s.client = redis.NewClusterClient(options)
	s.closers = append(s.closers, s.client.Close)
	return nil
}
