package redislock

import (
	"cmp"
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
	settings
	username, password string
	tls                *tls.Config
}

// A topology reads the rest of a URL, and returns the function that gives a store its clients.
type topology func(*redisURL) (attach func(*store), _ error)

func opener(read topology) driver.Opener {
	return func(target driver.URL, config driver.Config) (*driver.Connector, error) {
		return openStore(target, config, read, nil)
	}
}

func openStore(target driver.URL, config driver.Config, read topology, identify func(runID string) error) (*driver.Connector, error) {
	a := &redisURL{URL: target}
	if err := a.takeCommon(); err != nil {
		return nil, err
	}
	attach, err := read(a)
	if err != nil {
		return nil, err
	}
	return newConnector(config, a.settings, strings.HasSuffix(a.Scheme, "+cluster"), func(s *store) {
		s.conns, s.identify = dialer.New(config.Dial), identify
		attach(s)
	})
}

func (a *redisURL) takeCommon() (err error) {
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
	return lockurl.TakeCount(a.Params, "replicas", 0, &a.replicas)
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

func (a *redisURL) single() (func(*store), error) {
	if len(a.Hosts) > 1 {
		return nil, errors.New("redis:// takes one host: for several, use redis+cluster://, redis+sentinel:// or redis+quorum://")
	}
	options, err := a.serverOptions(lockurl.Addresses(a.Hosts, "6379")[0], a.Path)
	return func(s *store) { a.attachServer(s, *options, func(dial dialer.Func) dialer.Func { return dial }) }, err
}

func (a *redisURL) serverOptions(server, database string) (*redis.Options, error) {
	options, err := parseClientOptions(a.Params, redis.ParseURL)
	if err != nil {
		return nil, err
	}
	number, err := strconv.Atoi(cmp.Or(strings.Trim(database, "/"), "0"))
	if err != nil || number < 0 {
		return nil, errors.New("the URL's path is not a database number: write it like redis://HOST/0, and put parameters after a ?")
	}
	if a.Params.Get("db") == "" {
		options.DB = number
	}
	options.Addr, options.Username, options.Password = server, a.username, a.password
	return options, nil
}

// attachServer gives s its clients of a single server. find wraps their dialers, and may choose another address for each connection.
func (a *redisURL) attachServer(s *store, options redis.Options, find func(dialer.Func) dialer.Func) {
	options.AuthEmptyPassword, options.OnConnect = true, s.onConnect
	s.inlineConns = dialer.New(s.conns.Dial)
	s.inline = redis.NewClient(withoutRetries(options, find(dialer.WithTLS(s.inlineConns.Dial, a.tls))))
	s.client = redis.NewClient(withoutRetries(options, find(dialer.WithTLS(s.conns.Dial, a.tls))))
	s.closers = append(s.closers, s.inline.Close, s.client.Close)
}

// withoutRetries returns options under which the core, and not go-redis, decides on retries and deadlines.
func withoutRetries(options redis.Options, dial dialer.Func) *redis.Options {
	options.Dialer, options.MaxRetries, options.ContextTimeoutEnabled = deferDialErrors(dial), -1, true
	options.MaintNotificationsConfig = &maintnotifications.Config{Mode: maintnotifications.ModeDisabled}
	return &options
}

func (a *redisURL) cluster() (func(*store), error) {
	if database := strings.Trim(a.Path, "/"); database != "" && database != "0" {
		return nil, errors.New("only database 0 is supported in a Cluster: leave the path out")
	}
	options, err := parseClientOptions(a.Params, redis.ParseClusterURL)
	return func(s *store) { a.attachCluster(s, *options) }, err
}

func (a *redisURL) attachCluster(s *store, options redis.ClusterOptions) {
	options.Addrs, options.Username, options.Password = lockurl.Addresses(a.Hosts, "6379"), a.username, a.password
	options.AuthEmptyPassword, options.OnConnect = true, s.onConnect
	// Otherwise a node that hangs would delay the lookup of the node that replaces it.
	options.ReadTimeout = cmp.Or(options.ReadTimeout, s.config.Timeout)
	options.ContextTimeoutEnabled = true
	options.MaintNotificationsConfig = &maintnotifications.Config{Mode: maintnotifications.ModeDisabled}
	options.Dialer = deferDialErrors(dialer.WithTLS(s.conns.Dial, a.tls))
	s.client = redis.NewClusterClient(&options)
	s.closers = append(s.closers, s.client.Close)
}
