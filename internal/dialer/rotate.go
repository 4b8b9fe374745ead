package dialer

import (
	"cmp"
	"context"
	"hash/maphash"
	"net"
	"net/netip"
	"slices"
	"sync"
)

// Rotate returns a dial function that gives each address of a host name its
// turn. A plain dial always takes the first address that accepts a connection,
// whether or not the server there can serve.
func Rotate(dial Func) Func {
	var (
		seed  = maphash.MakeSeed() // Each client has its own order, which spreads the load.
		mu    sync.Mutex           // guards dials
		dials = map[string]int{}
	)
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		host, port, _ := net.SplitHostPort(address)
		ips, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", host) // If the name is bad, dial reports it.
		for i, ip := range ips {
			ips[i] = ip.Unmap()
		}
		slices.SortFunc(ips, func(a, b netip.Addr) int {
			return cmp.Or(a.BitLen()-b.BitLen(), cmp.Compare(maphash.Comparable(seed, a), maphash.Comparable(seed, b)))
		})
		ips = slices.Compact(ips)
		// One IPv4 and one IPv6 address are taken for one server, and dial picks the one that works.
		if len(ips) < 2 || len(ips) == 2 && ips[0].Is4() != ips[1].Is4() {
			return dial(ctx, network, address)
		}
		mu.Lock()
		ip := ips[dials[address]%len(ips)]
		dials[address]++
		mu.Unlock()
		return dial(ctx, network, net.JoinHostPort(ip.String(), port))
	}
}
