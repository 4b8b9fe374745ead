package distlock_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
)

// Whatever the network does to requests and replies, no leases that exclude each
// other are live together, tokens rise, and nothing is left once it has healed.
func TestContractHoldsUnderRandomFaults(t *testing.T) {
	var granted, lost int
	for seed := range uint64(100) {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				referee := runWithRandomFaults(t, seed)
				granted, lost = granted+referee.granted, lost+referee.lost
			})
		})
	}
	if granted < 3000 || lost < 100 {
		t.Fatalf("%d leases, %d of them lost: too few to show anything", granted, lost)
	}
}

// A claim is a lease's part in one name.
type claim struct {
	*distlock.Lease
	mode driver.Mode
}

type referee struct {
	mu            sync.Mutex
	live          map[string][]claim
	newest        map[string]int64
	granted, lost int
}

func (r *referee) admit(t *testing.T, name string, next claim) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.live[name] = slices.DeleteFunc(r.live[name], func(earlier claim) bool {
		select {
		case <-earlier.Context().Done():
			if errors.Is(context.Cause(earlier.Context()), distlock.ErrLost) {
				r.lost++
			}
			return true
		default:
			return false
		}
	})
	for _, earlier := range r.live[name] {
		if !next.mode.Shared || earlier.mode != next.mode || len(r.live[name]) == next.mode.Permits {
			t.Errorf("%s: %+v was granted while %d were live, one of them %+v", name, next.mode, len(r.live[name]), earlier.mode)
		}
	}
	if token, _ := distlock.TokenFrom(next.Context(), name); next.mode.Shared != (token == 0) || token != 0 && token <= r.newest[name] {
		t.Errorf("%s: token %d of %+v came after %d", name, token, next.mode, r.newest[name])
	} else if token != 0 {
		r.newest[name] = token
	}
	r.live[name] = append(r.live[name], next)
	r.granted++
}

// anySpan is as often microseconds as it is a TTL or more.
func anySpan(random *rand.Rand) time.Duration {
	return time.Duration(random.Int64N(int64(3*ttl) >> random.IntN(8) >> (12 * random.IntN(2))))
}

func runWithRandomFaults(t *testing.T, seed uint64) *referee {
	store, judge := newSimulation(), &referee{live: map[string][]claim{}, newest: map[string]int64{}}
	network := rand.New(rand.NewPCG(seed, 0))
	cutOffUntil := map[int]time.Time{}
	store.injectBy(func(locker int, _ string) fault {
		if network.IntN(60) == 0 {
			cutOffUntil[locker] = time.Now().Add(time.Duration(network.Int64N(int64(2 * ttl))))
		}
		if time.Now().Before(cutOffUntil[locker]) || network.IntN(6) == 0 {
			return []fault{outage, lostReply, stall, {before: anySpan(network)}, {after: anySpan(network)}}[network.IntN(5)]
		}
		return fault{}
	})

	lockers := []*distlock.Locker{store.open(t), store.open(t), store.open(t)}
	var workers sync.WaitGroup
	for worker := range 9 {
		random := rand.New(rand.NewPCG(seed, uint64(worker+1)))
		workers.Go(func() {
			for range 25 {
				lockOnce(t, lockers[worker%len(lockers)], judge, random)
			}
		})
	}
	workers.Wait()

	store.heal()
	elapse(6 * time.Second)
	equal(t, "claims after healing", store.claims(), 0)
	for _, locker := range lockers {
		must(t, locker.TryDo(t.Context(), "0", func(context.Context) error { return nil }))
		equal(t, "names and claims that the Locker remembers", locker.Remembered(), 0)
	}
	return judge
}

func lockOnce(t *testing.T, locker *distlock.Locker, judge *referee, random *rand.Rand) {
	names := []string{fmt.Sprint(random.IntN(2))}
	limit := 8 * anySpan(random)
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	defer cancel()
	options := [][]distlock.LockOption{
		nil, nil, {distlock.WithWait(anySpan(random))}, {distlock.WithWait(0)}, {distlock.WithMaxHold(1 + anySpan(random))},
	}[random.IntN(5)]
	lock, mode := locker.Mutex(names[0], options...).Lock, driver.Mode{}
	switch random.IntN(8) {
	case 0, 1:
		lock, mode = locker.RWMutex(names[0], options...).RLock, driver.Mode{Shared: true}
	case 2, 3:
		lock, mode = locker.Semaphore(names[0], 2, options...).Lock, driver.Mode{Shared: true, Permits: 2}
	case 4:
		names = []string{"1", "0"}
		lock = locker.MultiMutex(names, options...).Lock
	}
	began := time.Now()
	lease, err := lock(ctx)
	if took := time.Since(began); took > limit {
		t.Errorf("Lock took %v of %v", took, limit)
	}
	if err != nil {
		if !errors.Is(err, distlock.ErrLocked) && !errors.Is(err, distlock.ErrUnavailable) && !errors.Is(err, ctx.Err()) {
			t.Errorf("Lock: %v", err)
		}
		return
	}
	for _, name := range names {
		judge.admit(t, name, claim{lease, mode})
	}
	time.Sleep(anySpan(random))
	wasLost := lease.Context().Err() != nil
	if err := lease.Unlock(ctx); wasLost && !errors.Is(err, distlock.ErrLost) {
		t.Errorf("a stale Unlock returned %v", err)
	}
}
