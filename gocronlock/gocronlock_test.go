package gocronlock_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-co-op/gocron/v2"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/gocronlock"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/memlock"
	"github.com/distlock/distlock/once"
)

const ms = time.Millisecond

var stores atomic.Int32

func newStore() string { return fmt.Sprint("mem://gocron-", stores.Add(1)) }

func adapt(t *testing.T, locker *distlock.Locker) gocron.Locker {
	return locktest.Succeeds(gocronlock.New(locker))(t)
}

// startJob leaves a job running until the test ends.
func startJob(t *testing.T, replica gocron.Locker, job string) {
	t.Helper()
	running := locktest.Succeeds(replica.Lock(t.Context(), job))(t)
	t.Cleanup(func() { _ = running.Unlock(t.Context()) }) // the test may have closed its Locker
}

// A life is one replica's. It starts at born, fires at each of firings, and is gone.
type life struct {
	born    time.Duration
	firings []time.Duration
}

// ticks is a life that begins just before the tick first, and fires late by the same each time.
func ticks(first, last int, period, late time.Duration) life {
	l := life{born: time.Duration(first)*period - 100*ms}
	for tick := first; tick <= last; tick++ {
		l.firings = append(l.firings, time.Duration(tick)*period+late)
	}
	return l
}

// starts plays the lives on simulated time, as gocron would, and returns when the job started.
func starts(t *testing.T, work time.Duration, lives ...life) (started []time.Duration) {
	synctest.Test(t, func(t *testing.T) {
		var (
			mu      sync.Mutex
			inside  atomic.Int32
			running sync.WaitGroup
		)
		url, zero := newStore(), time.Now()
		fire := func(replica gocron.Locker) {
			lock, err := replica.Lock(t.Context(), "job")
			if err != nil {
				if lock != nil || !errors.Is(err, distlock.ErrLocked) {
					t.Error(lock, err)
				}
				return
			}
			if inside.Add(1) != 1 {
				t.Error("the job overlaps itself")
			}
			mu.Lock()
			started = append(started, time.Since(zero))
			mu.Unlock()
			time.Sleep(work)
			inside.Add(-1)
			if err := lock.Unlock(t.Context()); err != nil {
				t.Error(err)
			}
		}
		for _, l := range lives {
			locker := locktest.Open(t, url)
			running.Go(func() {
				time.Sleep(l.born)
				replica := adapt(t, locker)
				for _, at := range l.firings {
					time.Sleep(time.Until(zero.Add(at)))
					running.Go(func() { fire(replica) })
				}
			})
		}
		running.Wait()
	})
	return started
}

func TestWhenTheJobStarts(t *testing.T) {
	const s, h = time.Second, time.Hour
	at := func(times ...time.Duration) []time.Duration { return times }
	for name, c := range map[string]struct {
		work  time.Duration
		lives []life
		want  []time.Duration
	}{
		"300 ms apart":                         {10 * ms, []life{ticks(1, 3, s, 0), ticks(1, 3, s, 300*ms), ticks(1, 3, s, 600*ms)}, at(s, 2*s, 3*s)},
		"at one moment":                        {10 * ms, []life{ticks(1, 3, s, 0), ticks(1, 3, s, 0), ticks(1, 3, s, 0)}, at(s, 2*s, 3*s)},
		"a daily job, hours apart":             {10 * ms, []life{ticks(1, 2, 24*h, 0), ticks(1, 2, 24*h, 20*h)}, at(24*h, 48*h)},
		"a quick schedule":                     {ms, []life{ticks(2, 4, 100*ms, 0), ticks(2, 4, 100*ms, 30*ms)}, at(200*ms, 300*ms, 400*ms)},
		"the next takes over":                  {10 * ms, []life{ticks(1, 1, s, 0), ticks(1, 2, s, 300*ms), ticks(1, 3, s, 600*ms)}, at(s, 2300*ms, 3600*ms)},
		"an earlier one takes over":            {10 * ms, []life{ticks(1, 1, h, 600*ms), ticks(2, 3, h, 0)}, at(h+600*ms, 2*h, 3*h)},
		"restarted for each tick":              {10 * ms, []life{ticks(1, 1, s, 0), ticks(2, 2, s, 0), ticks(3, 3, s, 0)}, at(s, 2*s, 3*s)},
		"late and then on time":                {10 * ms, []life{{0, at(s, 2800*ms, 3*s)}}, at(s, 2800*ms, 3*s)},
		"started immediately":                  {10 * ms, []life{{0, at(0, h)}, {300 * ms, at(300*ms, h+300*ms)}, {600 * ms, at(600*ms, h+600*ms)}}, at(0, h)},
		"an uneven schedule":                   {10 * ms, []life{{0, at(h, h+s, 25*h, 25*h+s)}, {0, at(h+300*ms, h+1300*ms, 25*h+300*ms, 25*h+1300*ms)}}, at(h, h+s, 25*h, 25*h+s)},
		"a long job":                           {2500 * ms, []life{ticks(1, 7, s, 0), ticks(1, 7, s, 300*ms)}, at(s, 4*s, 7*s)},
		"a job that ends between two replicas": {1100 * ms, []life{ticks(1, 2, s, 0), ticks(1, 2, s, 300*ms), ticks(1, 2, s, 600*ms)}, at(s, 2300*ms)},
	} {
		t.Run(name, func(t *testing.T) {
			if got := starts(t, c.work, c.lives...); !slices.Equal(got, c.want) {
				t.Errorf("it started at %v, want %v", got, c.want)
			}
		})
	}
}

// Replicas come and go, and each firing is late by up to a twentieth of the period.
func TestEachTickRunsOnceThroughRollingRestarts(t *testing.T) {
	const period, last = time.Minute, 30
	for seed := range uint64(40) {
		random := rand.New(rand.NewPCG(seed, 0))
		var lives []life
		for range 1 + seed%4 {
			for first := 1; first <= last; {
				l := ticks(first, min(first+random.IntN(6), last), period, 0)
				l.born -= time.Duration(random.Int64N(int64(period * 9 / 10)))
				for i := range l.firings {
					l.firings[i] += time.Duration(random.Int64N(int64(period / 20)))
				}
				lives, first = append(lives, l), first+len(l.firings)
			}
		}
		started := starts(t, 10*ms, lives...)
		for i, at := range started {
			if len(started) != last || int(at/period) != i+1 {
				t.Fatalf("seed %d: it started at %v", seed, started)
			}
		}
	}
}

// Each replica counts the period from its own start, as with a DurationJob.
func TestReplicasWithNoTickInCommon(t *testing.T) {
	const period = time.Minute
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 1))
		lives := []life{ticks(1, 30, period, 0)}
		for range 20 {
			first, offset := 2+random.IntN(24), time.Duration(random.Int64N(int64(period)))
			l := ticks(first, first+random.IntN(5), period, offset)
			l.born = l.firings[0] - period
			lives = append(lives, l)
		}
		started := starts(t, ms, lives...)
		for i, at := range started[1:] {
			if gap := at - started[i]; gap < period*9/10 || gap > 2*period {
				t.Fatalf("seed %d: it started at %v", seed, started)
			}
		}
	}
}

// keep stores a start as another replica would.
func keep(t *testing.T, locker *distlock.Locker, start string) {
	locktest.Succeeds(once.Do(t.Context(), locker, "distlock.gocron:job", time.Hour, func(context.Context) ([]byte, error) { return []byte(start), nil }))(t)
}

func TestStoredFormat(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		locker := locktest.Open(t, "mem://")
		startJob(t, adapt(t, locker), "job")
		locktest.Refused(t, locker, "distlock.gocron:job")
		startJob(t, adapt(t, locker), "another job")
		for _, want := range []string{"=946684800000000000", ""} {
			time.Sleep(24*time.Hour - ms)
			if got, err := locker.Driver().Info().Results.Load(t.Context(), "distlock.gocron:job"); err != nil || string(got.Value) != want {
				t.Errorf("got %q, %v; want %q", got.Value, err, want)
			}
		}
	})
}

func TestClockFarAheadCostsOneTick(t *testing.T) {
	locker := locktest.Open(t, "mem://")
	keep(t, locker, fmt.Sprint(time.Now().AddDate(1, 0, 0).UnixNano()))
	replica := adapt(t, locker)
	if _, err := replica.Lock(t.Context(), "job"); !errors.Is(err, distlock.ErrLocked) {
		t.Errorf("got %v", err)
	}
	startJob(t, replica, "job")
}

func TestJobDoesNotRunUnlessItsStartIsKept(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		url, began := newStore(), time.Now()
		down := locktest.HookedResults{BeforeSave: func() error { return driver.ErrUnavailable }}
		lock, err := adapt(t, locktest.OpenWithResults(t, url, format.LargeResult, down.Around)).Lock(t.Context(), "job")
		if lock != nil || !errors.Is(err, distlock.ErrUnavailable) || errors.Is(err, distlock.ErrLocked) || time.Since(began) > 12*time.Second {
			t.Errorf("got %v, %v after %v", lock, err, time.Since(began))
		}
		synctest.Wait()
		startJob(t, adapt(t, locktest.Open(t, url)), "job")
	})
}

func TestUnusableStoreIsAnError(t *testing.T) {
	if _, err := gocronlock.New(locktest.OpenWithResults(t, "mem://", 0, nil)); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("a store without results: %v", err)
	}
	locker := locktest.Open(t, "mem://")
	keep(t, locker, "junk")
	if _, err := adapt(t, locker).Lock(t.Context(), "job"); !errors.Is(err, format.ErrDamaged) {
		t.Errorf("a foreign value: %v", err)
	}
}

func TestStoredHistory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		locker := locktest.OpenWithResults(t, "mem://", format.SmallResult, nil)
		replica, starts := adapt(t, locker), []string(nil)
		for range 200 {
			starts = append(starts, fmt.Sprint(time.Now().UnixNano()))
			locktest.Must(t, locktest.Succeeds(replica.Lock(t.Context(), "job"))(t).Unlock(t.Context()))
			time.Sleep(time.Minute)
		}
		got, err := locker.Driver().Info().Results.Load(t.Context(), "distlock.starts:job")
		if want := "=" + strings.Join(starts[9:199], " "); err != nil || string(got.Value) != want {
			t.Errorf("got %q, %v; want %q", got.Value, err, want)
		}
	})
}

func TestFailureIsLogged(t *testing.T) {
	var log locktest.Log
	locker := locktest.Open(t, "mem://", log.Option())
	replica := adapt(t, locker)
	startJob(t, replica, "job")
	if _, err := replica.Lock(t.Context(), "job"); !errors.Is(err, distlock.ErrLocked) || log.Has("did not run") {
		t.Errorf("a running job gave %v, or was logged", err)
	}
	memlock.Fail(locker, errors.New("no such user"))
	defer memlock.Fail(locker, nil)
	if _, err := replica.Lock(t.Context(), "job"); err == nil || !log.Has("did not run") || !log.Has("no such user") {
		t.Errorf("got %v, or nothing was logged", err)
	}
}
