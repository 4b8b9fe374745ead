package testserver

import (
	"fmt"
	"strings"
	"testing"
)

// Memcached starts one server. arguments are like "--disable-evictions".
func Memcached(t testing.TB, arguments ...string) *Server {
	t.Helper()
	port := reservePort(t)
	return start(t, description{
		product: "memcached", installed: "memcached", user: "memcache", port: port,
		command: func(_, bind string) []string {
			return append(words("memcached --listen=%s --port=%d --threads=2", bind, port), arguments...)
		},
		ready: func(address string) error {
			reply, err := MemcachedAsk(address, "version")
			if err == nil && !strings.HasPrefix(reply, "VERSION") {
				return fmt.Errorf("it says %q", reply)
			}
			return err
		},
	})
}

// MemcachedAsk returns the reply to one command.
func MemcachedAsk(address, command string) (string, error) {
	return converse(address, command+"\r\nquit\r\n", 16<<20)
}
