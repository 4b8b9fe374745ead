package etcdlock

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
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

// By default, gRPC's pause between dials grows to two minutes, which is longer than most leases last.
var reconnection = grpc.ConnectParams{
	Backoff:           backoff.Config{BaseDelay: 25 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: 400 * time.Millisecond},
	MinConnectTimeout: 5 * time.Second,
}

func open(target driver.URL, config driver.Config) (*driver.Connector, error) {
	settings, err := readURL(target)
	if err != nil {
		return nil, err
	}
	return &driver.Connector{Guarantees: guarantees, Connect: func(ctx context.Context) (driver.Driver, error) {
		return dial(ctx, settings, config)
	}}, nil
}

// dial connects through a client of the Locker's own.
func dial(ctx context.Context, settings clientv3.Config, config driver.Config) (driver.Driver, error) {
	if err := dialer.Reach(ctx, dialer.WithTLS(config.Dial, settings.TLS), settings.Endpoints); err != nil {
		return nil, err
	}
	conns := dialer.New(dialer.Rotate(config.Dial))
	life, endLife := context.WithCancel(context.Background())
	settings.Context = life
	settings.DialOptions = []grpc.DialOption{
		grpc.WithConnectParams(reconnection),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) { return conns.Dial(ctx, "tcp", address) }),
	}
	if settings.Username != "" {
		settings.DialOptions = append(settings.DialOptions, grpc.WithChainUnaryInterceptor(dropExpiredToken))
	}
	stop := context.AfterFunc(ctx, endLife) // clientv3.New logs in, and has no context of its own.
	client, err := clientv3.New(settings)
	stop()
	if err != nil {
		endLife()
		conns.Close()
		return nil, addConnectionHint(classify(err))
	}
	var hangUp func()
	if len(settings.Endpoints) == 1 && settings.AutoSyncInterval == 0 {
		hangUp = conns.Drop
	}
	connected, err := connect(ctx, client, config, func() {
		conns.Close()
		_ = client.Close() // The error is only its own cancellation.
		endLife()
	}, hangUp)
	return connected, addConnectionHint(err)
}

// addConnectionHint lists the likely causes of an outage at Open. gRPC keeps dialling, and reports none of them.
func addConnectionHint(err error) error {
	if !errors.Is(err, driver.ErrUnavailable) {
		return err
	}
	return fmt.Errorf("%w; the port is open, so check that it is the client port of a member with a leader, "+
		"and whether it needs etcds:// or tls_cert and tls_key", err)
}

// dropExpiredToken works around etcd 3.4.23, which refuses a login that carries an expired token. The client
// always sends its token, and would never log in again. A refused login is made to return an empty token,
// so that the next request is refused for having none, and the client's next login carries none.
func dropExpiredToken(ctx context.Context, method string, request, reply any,
	conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption,
) error {
	err := invoke(ctx, method, request, reply, conn, options...)
	if method == pb.Auth_Authenticate_FullMethodName && errors.Is(rpctypes.Error(err), rpctypes.ErrInvalidAuthToken) {
		return nil
	}
	return err
}

// etcdctlFlags maps the connection flags of etcdctl to what a URL has instead.
var etcdctlFlags = map[string]string{
	"cacert": "write tls_ca", "cert": "write tls_cert", "key": "write tls_key",
	"user": "write etcd://USER:PASSWORD@HOST", "endpoints": "write etcd://H1:2379,H2:2379",
	"dial-timeout": "write dial_timeout", "keepalive-time": "write keepalive_time", "keepalive-timeout": "write keepalive_timeout",
	"command-timeout":          "give each call a context with a deadline",
	"insecure-transport":       "write etcd:// for plain connections, or etcds:// for TLS",
	"insecure-skip-tls-verify": "give tls_ca and tls_server_name",
	"discovery-srv":            "list the members, as in etcd://H1:2379,H2:2379",
	"auth-jwt-token":           "pass your own client to etcdlock.New",
}

func readURL(target driver.URL) (settings clientv3.Config, err error) {
	settings = clientv3.Config{
		Endpoints: lockurl.Addresses(target.Hosts, "2379"), Logger: zap.NewNop(),
		DialKeepAliveTime: 10 * time.Second, DialKeepAliveTimeout: 5 * time.Second,
	}
	if strings.Trim(target.Path, "/") != "" {
		return settings, errors.New("an etcd URL has no path: to choose where the keys go, write ?prefix=PATH; " +
			"for a Unix socket, pass your own client to etcdlock.New")
	}
	for _, name := range slices.Sorted(maps.Keys(target.Params)) {
		if instead, known := etcdctlFlags[name]; known {
			return settings, fmt.Errorf("etcdctl's %s is not supported as a parameter: %s", name, instead)
		}
	}
	settings.Username, settings.Password = lockurl.TakeCredentials(target)
	if (settings.Username == "") != (settings.Password == "") {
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
