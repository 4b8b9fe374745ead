package harness

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/distlock/distlock/conformance"
)

// Memcached opens the server at address, and looks into it.
func Memcached(address string) conformance.Harness {
	var crawler sync.Mutex // The server has only one crawler, which lists the keys.
	return conformance.Harness{
		URL: "memcached://" + address + "?",
		TTL: TTL + time.Second, // A holder relies on a second less than the TTL.
		Stored: func(ctx context.Context, prefix string) (int, error) {
			crawler.Lock()
			defer crawler.Unlock()
			for {
				if stored, busy, err := countMemcachedKeys(ctx, address, prefix+":"); !busy {
					return stored, err
				}
			}
		},
		// The suite's checks of this use one name.
		Forget: func(_ context.Context, prefix string) error {
			client := memcache.New(address)
			defer func() { _ = client.Close() }()
			return errors.Join(client.Delete(prefix+":%marker"), client.Delete(prefix+":job"))
		},
		Drop: func(_ context.Context, prefix, name string) error {
			client := memcache.New(address)
			defer func() { _ = client.Close() }()
			return client.Delete(prefix + ":" + name)
		},
	}
}

func countMemcachedKeys(ctx context.Context, address, prefix string) (count int, busy bool, err error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return 0, false, err
	}
	defer func() { _ = conn.Close() }()
	_ = conn.SetDeadline(time.Now().Add(10 * time.Second))
	if _, err := io.WriteString(conn, "lru_crawler metadump hash\r\n"); err != nil {
		return 0, false, err
	}
	lines := bufio.NewScanner(conn)
	for lines.Scan() && strings.HasPrefix(lines.Text(), "key=") {
		if strings.HasPrefix(lines.Text(), "key="+url.QueryEscape(prefix)) && !strings.Contains(lines.Text(), url.QueryEscape(":%marker")) {
			count++
		}
	}
	if lines.Text() != "END" {
		err = fmt.Errorf("the list of keys ends with %q", lines.Text())
	}
	return count, strings.HasPrefix(lines.Text(), "BUSY"), err
}
