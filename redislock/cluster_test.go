package redislock_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/faultnet"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

// minorityHost is the source address by which a relay knows the connections of the node that is to be cut off.
const minorityHost = "127.0.0.2"

// relay returns a port that leads to target. The connections that crosses accepts go over border.
func relay(t *testing.T, target string, border *faultnet.Network, crosses func(source string) bool) (port string) {
	listener := locktest.Succeeds(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))(t)
	t.Cleanup(func() { _ = listener.Close() })
	forward := func(from net.Conn) {
		defer func() { _ = from.Close() }()
		dial := new(net.Dialer).DialContext
		if source, _, _ := net.SplitHostPort(from.RemoteAddr().String()); crosses(source) {
			dial = border.Dial
		}
		if to, err := dial(t.Context(), "tcp", target); err == nil {
			go func() { _, _ = io.Copy(to, from); _ = to.Close() }()
			_, _ = io.Copy(from, to)
		}
	}
	go func() {
		for from, err := listener.Accept(); err == nil; from, err = listener.Accept() {
			go forward(from)
		}
	}()
	_, port, _ = net.SplitHostPort(listener.Addr().String())
	return port
}

// putBehind sends all the traffic between the first node and the rest over border. It returns that node's new address.
func putBehind(t *testing.T, border *faultnet.Network, nodes []*testserver.Server) (announced string) {
	ctx, first := t.Context(), testserver.RedisClient(t, nodes[0])
	port := relay(t, nodes[0].Address, border, func(string) bool { return true })
	locktest.Must(t, first.ConfigSet(ctx, "bind-source-addr", minorityHost).Err())
	locktest.Must(t, first.ConfigSet(ctx, "cluster-announce-ip", "127.0.0.1").Err())
	locktest.Must(t, first.ConfigSet(ctx, "cluster-announce-port", port).Err())
	var buses []string
	for i, node := range nodes {
		client := testserver.RedisClient(t, node)
		bus := locktest.Succeeds(client.ConfigGet(ctx, "cluster-port").Result())(t)["cluster-port"]
		bus = relay(t, "127.0.0.1:"+bus, border, func(source string) bool { return i == 0 || source == minorityHost })
		locktest.Must(t, client.ConfigSet(ctx, "cluster-announce-bus-port", bus).Err())
		buses = append(buses, bus)
	}
	for _, node := range nodes {
		client := testserver.RedisClient(t, node)
		for _, bus := range buses {
			locktest.Eventually(t, "each node uses the relays", func() bool {
				view := client.ClusterNodes(ctx).Val()
				return strings.Contains(view, "@"+bus) && !strings.Contains(view, "disconnected")
			})
		}
	}
	replica := testserver.RedisClient(t, nodes[3])
	locktest.Eventually(t, "the replica follows over the border", func() bool {
		info := replica.Info(ctx, "replication").Val()
		return strings.Contains(info, "master_port:"+port) && strings.Contains(info, "master_link_status:up")
	})
	return "127.0.0.1:" + port
}

// A primary in a minority goes on renewing for up to 1.5 node timeouts. An operator can promote its replica at once.
func TestLongHolderBesideAFormerClusterPrimaryIsToldFirst(t *testing.T) {
	locktest.Slow(t)
	tests := map[string]func(*testing.T){}
	for name, forced := range map[string]bool{"after the timeout": false, "forced": true} {
		tests[name] = func(t *testing.T) {
			// The node timeout is so long that the TTL and half of it are too short for a grace period.
			ctx, nodes := t.Context(), testserver.RedisCluster(t, "--cluster-node-timeout", "10000")
			border := locktest.Succeeds(faultnet.New())(t)
			t.Cleanup(border.Close)
			announced, url := putBehind(t, border, nodes), "redis+cluster://"+testserver.Hosts(nodes[1:])+"?ttl=2s"
			holder := locktest.Open(t, url, distlock.WithSetting(func(config *driver.Config) {
				config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
					if address == announced {
						return new(net.Dialer).DialContext(ctx, network, nodes[0].Address)
					}
					return border.Dial(ctx, network, address)
				}
			}))
			other, former, replica := locktest.Open(t, url), testserver.RedisClient(t, nodes[0]), testserver.RedisClient(t, nodes[3])
			job := "job"
			for i := 0; former.Exists(ctx, "distlock:"+job).Err() != nil; i++ { // another node's name is redirected
				job = fmt.Sprint("job", i)
			}
			lease := locktest.Lock(t, holder, job)
			locktest.Lasts(t, lease, time.Second)

			border.Blackhole()
			if forced {
				locktest.Must(t, replica.Do(ctx, "cluster", "failover", "force").Err())
			}
			waiter := locktest.Start(ctx, other, job)
			locktest.Lasts(t, lease, 2500*time.Millisecond) // only the former primary can have renewed it
			next := locktest.Granted(t, waiter, time.Minute)
			if lease.Context().Err() == nil || next.Token() <= lease.Token() {
				t.Errorf("token %d was granted after %d, whose holder had heard: %v", next.Token(), lease.Token(), lease.Context().Err())
			}
			if role := former.Info(ctx, "replication").Val(); !strings.Contains(role, "role:master") {
				t.Errorf("the former primary was not cut off:\n%s", role)
			}
		}
	}
	locktest.Together(t, tests)
}
