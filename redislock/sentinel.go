package redislock

import (
	"cmp"
	"context"
	"errors"
	"net"
	"strconv"
	"strings"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock/internal/dialer"
	"github.com/distlock/distlock/internal/lockurl"
	"github.com/distlock/distlock/internal/tasks"
)

var errUnknownMaster = errors.New("the Sentinels do not know this master: check its name, in which letter case counts")

// A primaryFinder asks Sentinels for the primary's address. go-redis's own failover
// client is not used, because it prints each discovery to standard error.
type primaryFinder struct {
	master    string
	addresses []string
	clients   map[string]*redis.SentinelClient
	primary   *dialer.Set // the connections to the current primary

	mu        sync.Mutex // guards the fields below
	current   string     // the primary of the newest epoch
	epoch     int
	source    string        // the Sentinel that named it
	changes   int           // of current
	confirmed *confirmation // the latest, unless it failed
}

// A sentinelView is what one Sentinel says.
type sentinelView struct {
	primary   string
	failing   bool // the Sentinels agree that the primary is down, or are replacing it
	sentinels int  // how many there are
}

func (a *redisURL) sentinel() (func(*store), error) {
	master, database, _ := strings.Cut(strings.Trim(a.Path, "/"), "/")
	if named, given := lockurl.Take(a.Params, "master_name"); given {
		master, database = named, strings.Trim(a.Path, "/")
	}
	if master == "" {
		return nil, errors.New("the URL does not name the master: write redis+sentinel://HOST1,HOST2/MASTER")
	}
	username, _ := lockurl.Take(a.Params, "sentinel_username")
	password, _ := lockurl.Take(a.Params, "sentinel_password")
	inURL, _ := a.User.Password()
	options, err := a.serverOptions(master, "/"+database)
	return func(s *store) { a.attachSentinels(s, *options, username, cmp.Or(password, inURL)) }, err
}

// attachSentinels gives s its clients. The address in options is the master's name, and the credentials are the Sentinels'.
func (a *redisURL) attachSentinels(s *store, options redis.Options, username, password string) {
	control := s.conns
	s.conns = dialer.New(control.Dial)
	finder := &primaryFinder{master: options.Addr, addresses: lockurl.Addresses(a.Hosts, "26379"), clients: map[string]*redis.SentinelClient{}, primary: s.conns}
	s.finder, s.markers.overlap = finder, sentinelLag
	a.attachServer(s, options, finder.dialPrimary)
	s.closers = append(s.closers, func() error { control.Close(); return nil })
	for _, address := range finder.addresses {
		finder.clients[address] = redis.NewSentinelClient(withoutRetries(
			redis.Options{Addr: address, Username: username, Password: password}, dialer.WithTLS(control.Dial, a.tls)))
	}
	for address, client := range finder.clients {
		subscription := client.Subscribe(context.Background())
		s.closers = append(s.closers, subscription.Close, client.Close)
		s.tasks.Go(func() {
			_ = subscription.Subscribe(context.Background(), "+switch-master") // after a failure, go-redis subscribes again
			// An event is either a failover or a reconnection, during which one may have been missed.
			for range subscription.ChannelWithSubscriptions(redis.WithChannelHealthCheckInterval(s.config.TTL)) {
				_, _ = finder.ask(context.Background(), address) // if this Sentinel is down, its reconnection brings another event
			}
		})
	}
}

// ask returns a Sentinel's view. If that is the newest, it drops the connections to a former primary, which may still be taking writes.
func (f *primaryFinder) ask(ctx context.Context, sentinel string) (view sentinelView, _ error) {
	// During a failover, SENTINEL MASTER has the new epoch but the old address, so the address is asked for separately.
	state := f.clients[sentinel].Master(ctx, f.master)
	if hasPrefix(state.Err(), "No such master") {
		return view, errUnknownMaster
	} else if state.Err() != nil {
		return view, state.Err()
	}
	where := f.clients[sentinel].GetMasterAddrByName(ctx, f.master)
	if where.Err() != nil {
		return view, where.Err()
	}
	epoch, err := strconv.Atoi(state.Val()["config-epoch"])
	if err != nil || len(where.Val()) != 2 {
		return view, errUnknownMaster
	}
	primary, flags := net.JoinHostPort(where.Val()[0], where.Val()[1]), state.Val()["flags"]
	others, _ := strconv.Atoi(state.Val()["num-other-sentinels"])
	failing := strings.Contains(flags, "o_down") || strings.Contains(flags, "failover_in_progress")
	view = sentinelView{primary: primary, failing: failing, sentinels: others + 1}

	f.mu.Lock()
	defer f.mu.Unlock()
	// A Sentinel that is cut off from the others names a former primary, with an older epoch.
	// If the Sentinel that gave the newest epoch now gives an older one, it was reset, and its answer is accepted.
	if epoch >= f.epoch || sentinel == f.source {
		if primary != f.current {
			f.primary.Drop()
			f.changes++
		}
		f.current, f.epoch, f.source = primary, epoch, sentinel
	}
	return view, nil
}

func (f *primaryFinder) dialPrimary(dial dialer.Func) dialer.Func {
	return func(ctx context.Context, network, _ string) (net.Conn, error) {
		if _, err := tasks.First(ctx, f.addresses, f.ask); err != nil {
			return nil, err
		}
		f.mu.Lock()
		primary := f.current
		f.mu.Unlock()
		conn, err := dial(ctx, network, primary)
		f.mu.Lock()
		defer f.mu.Unlock()
		if err == nil && primary != f.current {
			_ = conn.Close()
			return nil, errors.New("the primary changed meanwhile")
		}
		return conn, err
	}
}
