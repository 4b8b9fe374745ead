package distlock_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/simstore"
)

const ttl = 30 * time.Second

var must = locktest.Must

type fault = simstore.Fault

// A simulation is a simulated store, and the link of the first Locker.
type simulation struct {
	*simstore.Queues
	*simstore.Link
}

func newSimulation() *simulation { return &simulation{simstore.NewQueues(0), new(simstore.Link)} }

// open returns another Locker, whose link has no faults.
func (s *simulation) open(t *testing.T) *distlock.Locker {
	return locktest.New(t, s.Connector(new(simstore.Link)))
}

// simulate runs a test on fake time, with one Locker open.
func simulate(t *testing.T, test func(t *testing.T, store *simulation, locker *distlock.Locker)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		store := newSimulation()
		test(t, store, locktest.New(t, store.Connector(store.Link)))
	})
}

// expect fails unless err matches want and none of the others.
func expect(t *testing.T, err, want error, not ...error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got %v, want %v", err, want)
	}
	for _, other := range not {
		if errors.Is(err, other) {
			t.Fatalf("%v must not match %v", err, other)
		}
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

// queue starts a Lock and returns once it is waiting.
func queue(ctx context.Context, locker *distlock.Locker, name string) <-chan locktest.Outcome {
	result := locktest.Start(ctx, locker, name)
	synctest.Wait()
	return result
}

// elapse lets fake time pass, and everything that it sets off.
func elapse(span time.Duration) {
	time.Sleep(span)
	synctest.Wait()
}
