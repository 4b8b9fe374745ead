package distlock_test

import (
	"context"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/failure"
	"github.com/distlock/distlock/internal/joint"
	"github.com/distlock/distlock/internal/lazy"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/simstore"
	"github.com/distlock/distlock/once"
)

// openMove reaches each store through its own link.
func openMove(t *testing.T, from, to *simulation) *distlock.Locker {
	move := locktest.Succeeds(distlock.Move(t.Context(), locktest.New(t, from.Connector(from.Link)), locktest.New(t, to.Connector(to.Link))))(t)
	t.Cleanup(func() { _ = move.Close() })
	return move
}

func TestMoveLevelsEveryTenSecondsAndAtClose(t *testing.T) {
	simulate(t, func(t *testing.T, old *simulation, alone *distlock.Locker) {
		next := newSimulation()
		move := openMove(t, old, next)
		for _, level := range []func(){func() { elapse(10*time.Second - 10*time.Millisecond) }, func() { must(t, move.Close()) }} {
			must(t, alone.RaiseTokens(t.Context(), locktest.Cycle(t, alone, "job")+1<<45)) // it takes 10 ms
			token := locktest.Cycle(t, alone, "job")
			level()
			equal(t, "the new store's token", locktest.Cycle(t, next.open(t), "job"), token+64)
		}
	})
}

func TestMoveKeepsResultsInBothStores(t *testing.T) {
	simulate(t, func(t *testing.T, old *simulation, onOld *distlock.Locker) {
		next := newSimulation()
		onNew := next.open(t)
		must(t, onOld.RaiseTokens(t.Context(), 1000))
		gives := func(locker *distlock.Locker, key, made, want string) {
			t.Helper()
			got, err := once.Do(t.Context(), locker, key, time.Hour, func(context.Context) ([]byte, error) { return []byte(made), nil })
			must(t, err)
			equal(t, key, string(got), want)
		}
		gives(onOld, "old", "1", "1")
		gives(onNew, "new", "2", "2")
		gives(onOld, "twice", "greater token", "greater token")
		gives(onNew, "twice", "lesser token", "lesser token")
		for _, move := range []*distlock.Locker{openMove(t, old, next), openMove(t, next, old)} {
			gives(move, "old", "again", "1")
			gives(move, "new", "again", "2")
			gives(move, "twice", "again", "greater token")
			gives(move, "both", "3", "3")
			gives(onOld, "both", "again", "3")
			gives(onNew, "both", "again", "3")
			must(t, once.Forget(t.Context(), move, "both"))
		}
		gives(onNew, "both", "4", "4")
	})
}

func TestOutageOfOneStoreStopsTheMoveButNotItsNeighbour(t *testing.T) {
	simulate(t, func(t *testing.T, old *simulation, _ *distlock.Locker) {
		stores := []*simulation{old, newSimulation()}
		move := openMove(t, stores[0], stores[1])
		for down, side := range []string{"the old store", "the new store"} {
			lease, began := locktest.Lock(t, move, "job"), time.Now()
			stores[down].Inject(simstore.Outage)
			<-lease.Context().Done()
			equal(t, "told after", time.Since(began), validity)
			err := move.Ping(t.Context())
			expect(t, err, distlock.ErrUnavailable)
			equal(t, "the error names "+side, strings.Contains(err.Error(), side), true)
			waiter := queue(t.Context(), move, "job")
			for range 5 {
				locktest.Cycle(t, stores[1-down].open(t), "job")
				elapse(time.Second)
			}
			stores[down].Heal()
			must(t, locktest.Granted(t, waiter, ttl).Unlock(t.Context()))
		}
	})
}

func TestLossInOneStoreOfAMoveKeepsTheOtherForTheMargin(t *testing.T) {
	simulate(t, func(t *testing.T, old *simulation, _ *distlock.Locker) {
		stores := []*simulation{old, newSimulation()}
		move := openMove(t, stores[0], stores[1])
		for dropped, store := range stores {
			lease := locktest.Lock(t, move, "job")
			waiter := queue(t.Context(), stores[1-dropped].open(t), "job")
			store.Drop("job")
			locktest.Lost(t, lease, ttl/3+time.Nanosecond)
			told := time.Now()
			next := locktest.Granted(t, waiter, ttl)
			equal(t, "handed on after", time.Since(told), ttl/10)
			must(t, next.Unlock(t.Context()))
		}
	})
}

func TestPermitsKeepTheirOrderBetweenTheStoresOfAMove(t *testing.T) {
	simulate(t, func(t *testing.T, old *simulation, _ *distlock.Locker) {
		next, slow := newSimulation(), new(simstore.Link)
		near, distant := openMove(t, old, next), openMove(t, &simulation{old.Queues, slow}, &simulation{next.Queues, slow})
		take := func() *distlock.Lease { return locktest.Succeeds(near.Semaphore("job", 5).Lock(t.Context()))(t) }
		first, second := take(), take()
		lower := make(chan locktest.Outcome, 1)
		go func() {
			lease, err := distant.Semaphore("job", 2).Lock(t.Context())
			lower <- locktest.Outcome{Lease: lease, Err: err}
		}()
		synctest.Wait()
		slow.Inject(fault{There: 50 * time.Millisecond})
		must(t, first.Unlock(t.Context()))
		for _, lease := range []*distlock.Lease{take(), locktest.Granted(t, lower, ttl), second} {
			must(t, lease.Unlock(t.Context()))
		}
	})
}

func TestLowerPermitInOneStoreDelaysAMoveOnlyBriefly(t *testing.T) {
	simulate(t, func(t *testing.T, old *simulation, _ *distlock.Locker) {
		next := newSimulation()
		move := openMove(t, old, next)
		for _, store := range []*simulation{old, next} {
			alone := locktest.Succeeds(store.open(t).Semaphore("job", 2).Lock(t.Context()))(t)
			must(t, locktest.Succeeds(move.Semaphore("job", 5).TryLock(locktest.Within(t, 2*time.Second)))(t).Unlock(t.Context()))
			must(t, alone.Unlock(t.Context()))
		}
	})
}

// openQuorum reaches each server through the link in its place.
func openQuorum(t *testing.T, servers []*simulation, links ...*simstore.Link) *distlock.Locker {
	return locktest.New(t, func(ctx context.Context, config driver.Config) (driver.Driver, error) {
		var members []*joint.Member
		for i, s := range servers {
			server := locktest.Succeeds(s.Connector(links[i])(ctx, config))(t)
			members = append(members, &joint.Member{Conn: lazy.Connected(&lazy.Store{Driver: server, Info: server.Info()})})
		}
		return joint.NewQuorum(ctx, members, config)
	})
}

func TestSickServerDoesNotSlowAQuorum(t *testing.T) {
	// The second server is a little further away, so a release reaches the first one sooner.
	near, far := fault{There: 100 * time.Microsecond}, fault{There: 300 * time.Microsecond}
	grants := func(third fault) (count int64) {
		synctest.Test(t, func(t *testing.T) {
			servers := []*simulation{newSimulation(), newSimulation(), newSimulation()}
			var granted atomic.Int64
			var turns sync.WaitGroup
			for range 2 {
				links := []*simstore.Link{{}, {}, {}}
				quorum := openQuorum(t, servers, links...)
				links[0].Inject(near)
				links[1].Inject(far, "release")
				links[2].Inject(third)
				turns.Go(func() {
					work := func(context.Context) error { granted.Add(1); time.Sleep(time.Millisecond); return nil }
					for ctx := locktest.Within(t, 300*time.Millisecond); quorum.Do(ctx, "job", work) == nil; {
					}
					for _, link := range links {
						link.Heal()
					}
				})
			}
			turns.Wait()
			count = granted.Load()
		})
		return count
	}
	healthy := grants(near)
	for sickness, third := range map[string]fault{"frozen": simstore.Stall, "slow": {There: 15 * time.Millisecond, Back: 15 * time.Millisecond}} {
		if sick := grants(third); healthy < 100 || sick < healthy*3/4 {
			t.Errorf("%d grants with a %s server, and %d without", sick, sickness, healthy)
		}
	}
}

// The holder could not reach the third server, so the waiter gets that one, after the others have turned it down.
func TestWaiterGivesUpAMinorityThatCameLate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		servers := []*simulation{newSimulation(), newSimulation(), newSimulation()}
		broken, slow := new(simstore.Link), new(simstore.Link)
		holder := openQuorum(t, servers, new(simstore.Link), new(simstore.Link), broken)
		other := openQuorum(t, servers, new(simstore.Link), new(simstore.Link), slow)
		broken.Inject(simstore.Outage)
		locktest.Lock(t, holder, "job")
		slow.Inject(fault{Back: 10 * time.Millisecond})
		queue(t.Context(), other, "job")
		elapse(100 * time.Millisecond)
		if slow.Count("release") == 0 {
			t.Error("the waiter keeps the third server from the holder")
		}
	})
}

func TestWaiterWinsWithASlowServerIfItMust(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		servers := []*simulation{newSimulation(), newSimulation(), newSimulation()}
		quorum := openQuorum(t, servers, servers[0].Link, servers[1].Link, servers[2].Link)
		locktest.Lock(t, servers[0].open(t), "job") // as if a dead claim had left it
		servers[2].Inject(fault{There: 15 * time.Millisecond, Back: 15 * time.Millisecond})
		must(t, locktest.Granted(t, queue(t.Context(), quorum, "job"), time.Second).Unlock(t.Context()))
	})
}

func TestQuorumReleasesAMinorityOnceItIsBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		servers := []*simulation{newSimulation(), newSimulation(), newSimulation()}
		quorum := openQuorum(t, servers, servers[0].Link, servers[1].Link, servers[2].Link)
		for _, s := range servers {
			lease := locktest.Lock(t, quorum, "job")
			synctest.Wait()
			s.Inject(simstore.Outage)
			must(t, lease.Unlock(t.Context()))
			elapse(ttl / 3)
			s.Heal()
			elapse(failure.OutagePause)
			equal(t, "claims", s.Claims(), 0)
		}
	})
}
