package etcdlock

import (
	"context"
	"errors"
	"net"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/dialer"
	"github.com/distlock/distlock/internal/lockurl"
)

func init() {
	distlock.Register("etcd", open)
	distlock.Register("etcds", open)
}

// gRPC's own pause between dials grows to two minutes, which no lease outlasts.
var reconnection = grpc.ConnectParams{
	Backoff:           backoff.Config{BaseDelay: 25 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: 400 * time.Millisecond},
	MinConnectTimeout: 5 * time.Second,
}

func open(ctx context.Context, target driver.URL, config driver.Config) (driver.Driver, error) {
	settings, err := readURL(target)
	if err != nil {
		return nil, err
	}
	if err := dialer.Reach(ctx, dialer.WithTLS(config.Dial, settings.TLS), settings.Endpoints); err != nil {
		return nil, err
	}
	conns := dialer.New(config.Dial)
	life, endLife := context.WithCancel(context.Background())
	settings.Context = life
	settings.DialOptions = []grpc.DialOption{
		grpc.WithConnectParams(reconnection),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) { return conns.Dial(ctx, "tcp", address) }),
	}
	stop := context.AfterFunc(ctx, endLife) // New logs in, and takes no other context
	client, err := clientv3.New(settings)
	stop()
	if err != nil {
		endLife()
		conns.Close()
		return nil, classify(err)
	}
	return connect(ctx, client, config, func() {
		conns.Close()
		_ = client.Close() // it reports its own cancellation
		endLife()
	})
}

func readURL(target driver.URL) (settings clientv3.Config, err error) {
	settings = clientv3.Config{
		Endpoints: lockurl.Addresses(target.Hosts, "2379"), Logger: zap.NewNop(),
		DialKeepAliveTime: 10 * time.Second, DialKeepAliveTimeout: 5 * time.Second,
	}
	if strings.Trim(target.Path, "/") != "" {
		return settings, errors.New("an etcd URL has no path: to choose where the keys go, write ?prefix=PATH")
	}
	if settings.Username, settings.Password = lockurl.TakeCredentials(target); (settings.Username == "") != (settings.Password == "") {
		return settings, errors.New("etcd needs both a user and a password: write USER:PASSWORD@")
	}
	if settings.TLS, err = lockurl.TakeTLS(target.Params, target.Scheme == "etcds", "etcds"); err != nil {
		return settings, err
	}
	return settings, errors.Join(
		lockurl.TakeDuration(target.Params, "dial_timeout", &settings.DialTimeout),
		lockurl.TakeDuration(target.Params, "keepalive_time", &settings.DialKeepAliveTime),
		lockurl.TakeDuration(target.Params, "keepalive_timeout", &settings.DialKeepAliveTimeout),
		lockurl.TakeDuration(target.Params, "auto_sync_interval", &settings.AutoSyncInterval),
		lockurl.RefuseRest(target.Params, append([]string{
			"username", "password", "dial_timeout", "keepalive_time", "keepalive_timeout", "auto_sync_interval",
		}, lockurl.TLSParams...)...))
}
