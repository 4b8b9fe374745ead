package memcachelock

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/dialer"
	"github.com/distlock/distlock/internal/lockurl"
)

func init() {
	distlock.Register("memcached", open)
	distlock.Register("memcache", open)
}

func open(target driver.URL, config driver.Config) (*driver.Connector, error) {
	params := target.Params
	if len(target.Hosts) > 1 {
		return nil, errors.New("several hosts are given, and Lockers whose lists differ would not exclude each other: give one, or pass your own client to memcachelock.New")
	}
	if strings.Trim(target.Path, "/") != "" {
		return nil, errors.New("the URL has a path, and Memcached has no databases: use prefix= to set locks apart")
	}
	user, password := lockurl.TakeCredentials(target)
	choices := []string{"false", "true"}
	if slices.ContainsFunc(lockurl.TLSParams, params.Has) {
		choices = choices[1:]
	}
	secure, choiceErr := lockurl.TakeChoice(params, "tls", choices...)
	tlsConfig, tlsErr := lockurl.TakeTLS(params, secure != "false", "")
	known := append([]string{"username", "password", "tls"}, lockurl.TLSParams...)
	if err := cmp.Or(choiceErr, tlsErr, lockurl.RefuseRest(params, known...)); err != nil {
		return nil, err
	}
	return newConnector(config, func(ctx context.Context) (driver.Driver, error) {
		conns := dialer.New(config.Dial)
		address := lockurl.Addresses(target.Hosts, "11211")[0]
		srv := &server{address: address, dial: conns.Dial, tls: tlsConfig, user: user, password: password, ttl: config.TTL}
		s := &store{client: memcache.NewFromSelector(srv), conns: conns}
		srv.closeIdle, s.client.DialContext = s.client.Close, srv.connect
		s.client.Timeout, s.client.MaxIdleConns = max(config.Timeout, 2*time.Second), callLimit+renewalLimit
		err := s.start(ctx, config)
		if err == nil {
			err = s.classify(srv.preflight(ctx, config.Logger))
		}
		if err != nil {
			_ = s.Close(ctx)
			return nil, err
		}
		return s, nil
	})
}
