package locktest

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/timing"
	"github.com/distlock/distlock/once"
)

// A Take is any of the calls that take a lock.
type Take = func(context.Context) (*distlock.Lease, error)

// ToldFirst checks that take, which waits for the name "job", gets it only a tenth of the TTL after its
// holder was told. The network hides from that holder what upset does to the server. url has the prefix.
func ToldFirst(t *testing.T, url string, upset func(), take func(context.Context) error) {
	const ttl = 6 * time.Second
	holder, link := OpenLinked(t, url, distlock.WithTTL(ttl))
	lease, told := Lock(t, holder, "job"), make(chan time.Time, 1)
	context.AfterFunc(lease.Context(), func() { told <- time.Now() })
	link.Blackhole()
	upset()
	Must(t, take(Within(t, Timeout)))
	if lease.Context().Err() == nil {
		t.Fatal("the lock was handed on while its holder still worked")
	} else if notice := time.Since(<-told); notice < ttl/20 { // half of the tenth allows for this test's own goroutine
		timing.Miss(t, "the holder was told only %v earlier", notice)
	}
}

// Mingle has writers, readers and permits wait, try and give up on one name.
func Mingle(t *testing.T, lockers []*distlock.Locker, name string) {
	var (
		mu              sync.Mutex // guards inside and entered
		inside, entered [3]int     // writers, readers, permits
		running         sync.WaitGroup
	)
	visit := func(kind int) error {
		mu.Lock()
		inside[kind]++
		entered[kind]++
		seen := inside
		mu.Unlock()
		time.Sleep(3 * time.Millisecond) // work, which leaves room for an intruder
		mu.Lock()
		defer mu.Unlock()
		if inside[kind]--; seen[0]+seen[1]+seen[2] != seen[kind] || seen[0] > 1 || seen[2] > 2 {
			return fmt.Errorf("writers, readers and permits inside: %v", seen)
		}
		return nil
	}
	ctx := Within(t, 2*Timeout)
	for seed := range 3 * len(lockers) {
		locker, random := lockers[seed%len(lockers)], rand.New(rand.NewPCG(1, uint64(seed)))
		rw, semaphore := locker.RWMutex(name), locker.Semaphore(name, 2)
		ways := [3][2]Take{{rw.Lock, rw.TryLock}, {rw.RLock, rw.TryRLock}, {semaphore.Lock, semaphore.TryLock}}
		running.Go(func() {
			for range 20 {
				kind, manner, timeout := (random.IntN(5)+1)/2, random.IntN(6), Timeout
				if manner == 0 {
					timeout = time.Duration(random.IntN(20)) * time.Millisecond
				}
				waiting, cancel := context.WithTimeout(ctx, timeout)
				lease, err := ways[kind][manner/5](waiting)
				if cancel(); err == nil {
					err = errors.Join(visit(kind), lease.Unlock(ctx))
				} else if manner == 0 && errors.Is(err, context.DeadlineExceeded) || manner == 5 && errors.Is(err, distlock.ErrLocked) {
					continue
				}
				if err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	if running.Wait(); min(entered[0], entered[1], entered[2]) < 10 {
		t.Errorf("too few got in: %v", entered)
	}
}

// SQLModes checks what the modes of a SQL server have in common. url names no mode.
func SQLModes(t *testing.T, url string) {
	modes := []string{url, url + "&mode=row", url + "&mode=lease"}
	open := func(t *testing.T, mode int, options ...distlock.Option) *distlock.Locker {
		return Open(t, modes[mode%len(modes)], append(options, distlock.WithPrefix(t.Name()))...)
	}
	t.Run("ExcludeEachOtherAndShareTokensAndResults", func(t *testing.T) {
		lockers := []*distlock.Locker{open(t, 0), open(t, 1), open(t, 2), open(t, 0)}
		Contend(t, lockers, "job", 15)
		Mingle(t, lockers, "job")
		for _, locker := range lockers {
			kept, err := once.Do(t.Context(), locker, "key", time.Hour, func(context.Context) ([]byte, error) { return fmt.Appendf(nil, "%p", locker), nil })
			if err != nil || string(kept) != fmt.Sprintf("%p", lockers[0]) {
				t.Errorf("the result is %q, %v", kept, err)
			}
		}
	})
	t.Run("LockersWithManyOtherWaitsAreServedInOrder", func(t *testing.T) {
		holder := open(t, 0)
		lease := Lock(t, holder, "job")
		GrantedAll(t, StartAll(t, holder, "other", 6))
		var waiters []<-chan Outcome
		for place := range 8 {
			locker := open(t, place)
			StartAll(t, locker, "other", 6)
			waiters = append(waiters, Start(t.Context(), locker, "job"))
			Eventually(t, "it has queued", func() bool { return len(Succeeds(holder.Inspect(t.Context(), "job"))(t).Waiters) == place+1 })
		}
		for _, waiter := range waiters {
			Must(t, lease.Unlock(t.Context()))
			lease = Granted(t, waiter, Prompt)
		}
	})
	t.Run("HundredPermitsTakeFourConnections", func(t *testing.T) {
		var conns Conns
		permits := open(t, 0, distlock.WithSetting(conns.Option)).Semaphore("job", 100)
		for range 100 {
			UnlockAtClose(Succeeds(permits.Lock(Within(t, Timeout)))(t))
		}
		_, err := permits.TryLock(t.Context())
		if _, peak := conns.Count(); peak > 4 || !errors.Is(err, distlock.ErrLocked) {
			t.Errorf("%d connections were open at once, and one more permit gives %v", peak, err)
		}
	})
	t.Run("WatchersOfAThousandNamesSeeEveryChange", func(t *testing.T) {
		const names = 1000
		var (
			started, watching sync.WaitGroup
			watcher, ctx      = open(t, 0), Within(t, 2*Timeout)
			seen, failures    atomic.Int32
		)
		for i := range names {
			started.Add(1)
			watching.Go(func() {
				hasStarted := sync.OnceFunc(started.Done)
				defer hasStarted()
				for line, err := range watcher.Watch(ctx, fmt.Sprint(i)) {
					if hasStarted(); err != nil {
						failures.Add(1)
					} else if len(line.Holders) == 1 && !line.Holders[0].Foreign {
						seen.Add(1)
						return
					}
				}
			})
		}
		started.Wait()
		GrantedAll(t, StartAll(t, open(t, 0), "", names))
		if watching.Wait(); seen.Load() != names || failures.Load() > 0 {
			t.Errorf("%d changes were seen, and %d outages reported", seen.Load(), failures.Load())
		}
	})
	t.Run("WaiterAsksForTheEntryAndTheCompanionAtOnce", func(t *testing.T) {
		// With a grace period, Postgres gets both in one message.
		locker, link := OpenLinked(t, url, distlock.WithTTL(time.Minute), distlock.WithLockDelay(0))
		Cycle(t, locker, "at once")
		link.HoldRequests()
		waiter := Start(t.Context(), locker, "at once")
		Eventually(t, "both requests are on their way", func() bool { return link.Pending() == 2 })
		link.Heal()
		lease := Granted(t, waiter, Prompt)
		link.HoldRequests()
		go func() { _ = lease.Unlock(t.Context()) }()
		Eventually(t, "both releases are on their way", func() bool { return link.Pending() == 2 })
	})
}
