package all_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

// A mistyped URL can turn any text into a host name, which must not reach a name server.
func init() {
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		return nil, errors.New("these tests use no name server")
	}}
}

// mistypings have a scheme (%[1]s), a password as it was typed (%[2]s) and an address (%[3]s).
var mistypings = []string{
	"%[1]s://app:%[2]s@%[3]s/0", "%[1]s:/app:%[2]s@%[3]s", "%[1]s:///app:%[2]s@%[3]s", "%[1]s:app:%[2]s@%[3]s", "%[1]s//app:%[2]s@%[3]s",
	"%[1]s://%[1]s://app:%[2]s@%[3]s", "'%[1]s://app:%[2]s@%[3]s'", "%[1]s://app:%[2]s@tcp(%[3]s)/db", "%[1]s://app:%[2]s",
	"%[1]s://app/%[2]s@%[3]s", "%[1]s://app;%[2]s@%[3]s", "%[1]s://app %[2]s@%[3]s", "%[1]s://app@%[2]s@%[3]s",
	"%[1]s://%[3]s,password=%[2]s,ssl=False", "%[1]s://localhost,password=%[2]s", "%[1]s://localhost;Pwd=%[2]s;", "%[1]s://%[3]s/0&password=%[2]s",
	"%[1]s://%[3]s/0 password=%[2]s", "%[1]s://%[3]s?password=%[2]s", "%[1]s://%[3]s?Password=%[2]s&username=app", "%[1]s://%[3]s?password:%[2]s",
	"%[1]s://%[3]s?password%%3D%[2]s", "%[1]s://%[3]s?ttl=5s?password=%[2]s", "%[1]s://%[3]s?username=app,password=%[2]s",
	"%[1]s://%[3]s?username=app%%26password%%3D%[2]s",
}

// randomPassword returns words that no message has by chance, joined by characters that mean something in a URL.
func randomPassword(random *rand.Rand) (password string, words []string) {
	for i := range 1 + random.IntN(3) {
		if i > 0 {
			password += []string{"@", "/", "?", "#", "%", "%41", "&", "=", ":", ",", ";", " ", "+", "[", "'", `\`, "ü"}[random.IntN(17)]
		}
		words = append(words, fmt.Sprintf("zq%06x", random.IntN(1<<24)))
		password += words[i]
	}
	return password, words
}

func TestNoPartOfAPasswordIsShownHoweverTheURLIsMistyped(t *testing.T) {
	t.Parallel()
	// These three servers quote what they are sent. The other backends only dial.
	nobody := testserver.UnusedAddress(t)
	addresses := map[string]string{
		"redis": testserver.Redis(t).Address, "postgres": testserver.Postgres(t).Address, "mysql": testserver.MySQL(t).Address,
		"redis+cluster": nobody, "redis+sentinel": nobody, "etcd": nobody, "zk": nobody, "memcached": nobody,
	}
	var running sync.WaitGroup
	for scheme, address := range addresses {
		for seed, mistyping := range mistypings {
			running.Go(func() {
				random := rand.New(rand.NewPCG(uint64(seed), uint64(len(scheme))))
				for range 8 {
					password, words := randomPassword(random)
					url := fmt.Sprintf(mistyping, scheme, password, address)
					if strings.HasSuffix(mistyping, "app:%[2]s") && strings.Contains(password, "@") {
						continue // this is a correct URL of another host
					}
					shown := openAndShow(t, url, address)
					for _, word := range words {
						if strings.Contains(strings.ToLower(shown), word) {
							t.Errorf("%s shows %s: %s", url, word, shown)
						}
					}
				}
			})
		}
	}
	running.Wait()
}

// openAndShow returns the error of Open and its log. It connects to no address except allowed.
func openAndShow(t *testing.T, url, allowed string) string {
	path := filepath.Join(t.TempDir(), "log")
	log := locktest.Succeeds(os.Create(path))(t)
	defer func() { _ = log.Close() }()
	logger := slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelDebug}))
	locker, err := distlock.Open(locktest.Within(t, time.Second), url, distlock.WithLogger(logger), distlock.WithSetting(func(config *driver.Config) {
		config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			if address != allowed {
				return nil, &net.OpError{Op: "dial", Net: network, Err: errors.New("no route to " + address)}
			}
			return new(net.Dialer).DialContext(ctx, network, address)
		}
	}))
	if err == nil {
		_ = locker.Close()
	}
	return fmt.Sprint(err, read(t, path))
}
