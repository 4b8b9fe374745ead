package redislock

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/grace"
	"github.com/distlock/distlock/internal/joint"
	"github.com/distlock/distlock/internal/lazy"
	"github.com/distlock/distlock/internal/lockurl"
)

// openQuorum opens each host as a single server. One that is down is connected when it is back.
func openQuorum(target driver.URL, config driver.Config) (*driver.Connector, error) {
	addresses := lockurl.Addresses(append(target.Hosts, target.Params["addr"]...), "6379")
	target.Params.Del("addr")
	if len(addresses) < 3 || len(slices.Compact(slices.Sorted(slices.Values(addresses)))) < len(addresses) {
		return nil, errors.New("a quorum needs three or more different servers: write redis+quorum://HOST1,HOST2,HOST3")
	}
	var addressOfRun sync.Map
	servers := make([]*driver.Connector, len(addresses))
	for i, address := range addresses {
		server := target
		server.Hosts, server.Params = []string{address}, maps.Clone(target.Params)
		var err error
		servers[i], err = openStore(server, config, (*redisURL).single, func(runID string) error {
			if other, _ := addressOfRun.LoadOrStore(runID, address); runID != "" && other != address {
				return replyError(fmt.Sprintf("this is the same server as %s: give servers that are independent of each other", other))
			}
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
	return &driver.Connector{Guarantees: joint.KeptByQuorum(guarantees(false)), Connect: func(ctx context.Context) (driver.Driver, error) {
		peers := new(grace.Peers)
		members := make([]*joint.Member, len(servers))
		for i, connector := range servers {
			members[i] = &joint.Member{Name: addresses[i], Conn: lazy.New(func(ctx context.Context) (*lazy.Store, error) {
				ctx, cancel := context.WithTimeout(ctx, lazy.ConnectTimeout)
				defer cancel()
				server, err := connector.Connect(ctx)
				if err != nil {
					return nil, err
				}
				return grace.Protect(ctx, &lazy.Store{Driver: server, Info: server.Info()}, config, peers)
			})}
		}
		return joint.NewQuorum(ctx, members, config)
	}}, nil
}
