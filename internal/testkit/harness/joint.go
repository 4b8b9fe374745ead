package harness

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/distlock/distlock/conformance"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

// Move opens "from -> to". Its count of what is stored leaves out the ID that a move keeps in each store.
func Move(from, to conformance.Harness) conformance.Harness {
	move := several(from.URL+" -> "+to.URL, from, to)
	stored := move.Stored
	move.Stored = func(ctx context.Context, prefix string) (int, error) {
		count, err := stored(ctx, prefix)
		return count - 2, err
	}
	return move
}

// Quorum opens the Redis servers as a quorum, with the parameters in query.
func Quorum(t testing.TB, servers []*testserver.Server, query string) conformance.Harness {
	var each []conformance.Harness
	for _, server := range servers {
		// A quorum cancels the try of a server that answers last, whose release then leaves a tombstone.
		each = append(each, Redis("", testserver.RedisClient(t, server), ":withdrawn:"))
	}
	return several("redis+quorum://"+testserver.Hosts(servers)+"?"+query, each...)
}

// several counts the claims of the store that has the most, and drops a lock from every store that has it.
func several(url string, stores ...conformance.Harness) conformance.Harness {
	all := conformance.Harness{URL: url}
	for _, store := range stores {
		all.TTL, all.Tick = max(all.TTL, store.TTL), max(all.Tick, store.Tick)
	}
	all.Claims = func(ctx context.Context, prefix, name string) (most int, err error) {
		for _, store := range stores {
			claims, failure := store.Claims(ctx, prefix, name)
			most, err = max(most, claims), errors.Join(err, failure)
		}
		return most, err
	}
	all.Stored = func(ctx context.Context, prefix string) (total int, err error) {
		for _, store := range stores {
			stored, failure := store.Stored(ctx, prefix)
			total, err = total+stored, errors.Join(err, failure)
		}
		return total, err
	}
	if !slices.ContainsFunc(stores, func(store conformance.Harness) bool { return store.Forget == nil }) {
		all.Forget = func(ctx context.Context, prefix string) (err error) {
			for _, store := range stores {
				err = errors.Join(err, store.Forget(ctx, prefix))
			}
			return err
		}
	}
	all.Drop = func(ctx context.Context, prefix, name string) error {
		err := errNotHeld
		for _, store := range stores {
			if failure := store.Drop(ctx, prefix, name); !errors.Is(failure, errNotHeld) {
				if err = failure; err != nil {
					return err
				}
			}
		}
		return err
	}
	return all
}
