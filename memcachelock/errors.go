package memcachelock

import (
	"errors"
	"fmt"
	"strings"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/distlock/distlock/internal/dialer"
)

var (
	errLogin = errors.New("the Memcached server refused the login: check the user and the password, and that it was started with --auth-file")
	errNoCAS = errors.New("this Memcached has no compare-and-swap, so no lock could be taken: start it without --disable-cas")

	errSeveralServers = errors.New("this address leads to several Memcached servers, and each would grant the same lock: " +
		"give the address of one server, not that of a configuration endpoint or a load balancer, and stop a server that was replaced")
)

// unexpectedReply starts each error in which the client quotes a reply.
const unexpectedReply = "memcache: unexpected"

func unexpected(reply string) error { return fmt.Errorf("%s reply: %q", unexpectedReply, reply) }

// classify is the table of errors. The client has no types for the server's replies, so their text is matched.
func classify(err error) error {
	says := func(text string) bool { return strings.Contains(err.Error(), text) }
	switch {
	case errors.Is(err, errLogin), errors.Is(err, errNoCAS), errors.Is(err, errSeveralServers), errors.Is(err, memcache.ErrNoServers):
		return err
	case says("CLIENT_ERROR unauthenticated"):
		return errLogin
	case says("SERVER_ERROR object too large"):
		return fmt.Errorf("%w; raise the server's --max-item-size, or shorten the owner label", err)
	case says("SERVER_ERROR"), says("ERROR Too many open connections"):
		// These may pass: the memory is full, a proxy cannot reach its server, or the server has no connection to spare.
	case says(unexpectedReply):
		return fmt.Errorf("%w; check that this is a Memcached server, and that any proxy passes add, gets and cas", err)
	}
	return dialer.Failure(err)
}

// isConflict reports whether the item changed between two requests, so it must be read again.
func isConflict(err error) bool {
	return errors.Is(err, memcache.ErrCacheMiss) || errors.Is(err, memcache.ErrCASConflict) || errors.Is(err, memcache.ErrNotStored)
}
