package distlock_test

import (
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/simstore"
)

// A forgetful is a simulated store that can lose its holds.
type forgetful struct {
	*testing.T
	*simstore.Queues
}

func onForgetful(t *testing.T, name string, test func(f forgetful)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			store := simstore.NewQueues(0)
			store.Forgetful = true
			test(forgetful{t, store})
		})
	})
}

func (f forgetful) open(options ...distlock.Option) (*distlock.Locker, *simstore.Link) {
	link := new(simstore.Link)
	return locktest.New(f, f.Connector(link), options...), link
}

// waits checks how long a Lock takes.
func (f forgetful) waits(locker *distlock.Locker, want time.Duration) *distlock.Lease {
	f.Helper()
	began := time.Now()
	lease := locktest.Succeeds(locker.Mutex("job").Lock(f.Context()))(f)
	if waited := time.Since(began); waited < want-2*time.Second || waited > want+time.Second {
		f.Fatalf("Lock took %v, want %v", waited, want)
	}
	return lease
}

// Each loses the holds that are taken after it has been prepared.
var losses = map[string]func(forgetful) (lose func()){
	"flush":    func(f forgetful) func() { return f.Flush },
	"restore":  func(f forgetful) func() { return f.Backup() },
	"failover": func(f forgetful) func() { restore := f.Backup(); return func() { restore(); f.NewEpoch() } },
}

func TestGracePeriodOutlastsAHolderThatIsCutOff(t *testing.T) {
	for name, prepare := range losses {
		onForgetful(t, name, func(f forgetful) {
			var log locktest.Log
			holder, link := f.open(distlock.WithTTL(time.Minute))
			other, _ := f.open(distlock.WithTTL(time.Second), log.Option())
			lose := prepare(f)
			lease := locktest.Lock(f, holder, "job")
			locktest.Cycle(f, other, "another")
			link.Inject(simstore.Stall)
			lose()
			_, err := other.Mutex("job").TryLock(f.Context())
			if !errors.Is(err, distlock.ErrUnavailable) || !strings.Contains(err.Error(), "may have lost locks") || !strings.Contains(err.Error(), "another 1m0s") {
				f.Fatalf("TryLock: %v", err)
			}
			must(f, other.Ping(f.Context()))
			f.waits(other, time.Minute)
			if lease.Context().Err() == nil || !log.Has("grace period") {
				f.Fatalf("the holder has the error %v, or nothing was logged", lease.Context().Err())
			}
		})
	}
}

func TestHolderObjectsToANewProcess(t *testing.T) {
	for name, prepare := range losses {
		onForgetful(t, name, func(f forgetful) {
			holder, _ := f.open()
			lose := prepare(f)
			lease := locktest.Lock(f, holder, "job")
			lose()
			if name == "restore" { // only a holder can tell
				elapse(time.Second)
			}
			other, _ := f.open(distlock.WithTTL(time.Second))
			f.waits(other, ttl)
			expect(f.T, lease.Unlock(f.Context()), distlock.ErrLost)
		})
	}
}

func TestGracePeriod(t *testing.T) {
	onForgetful(t, "only the first Open waits", func(f forgetful) {
		began := time.Now()
		first, link := f.open()
		second, _ := f.open()
		if waited := time.Since(began); waited < time.Second || waited > 2*time.Second {
			f.Fatalf("two Opens took %v", waited)
		}
		locktest.Succeeds(second.Mutex("other").TryLock(f.Context()))(f)
		before := link.Count()
		locktest.Cycle(f, first, "job")
		elapse(time.Hour)
		equal(f.T, "requests for a cycle and an idle hour", link.Count()-before, 2)
		link.Inject(fault{There: 100 * time.Millisecond})
		began = time.Now()
		locktest.Lock(f, first, "job")
		if waited := time.Since(began); waited > 200*time.Millisecond {
			f.Fatalf("a Lock after an idle hour took %v", waited)
		}
	})
	onForgetful(t, "holds that are left are renewed", func(f forgetful) {
		holder, _ := f.open()
		lease := locktest.Lock(f, holder, "job")
		f.NewEpoch()
		locktest.Lasts(f, lease, 3*ttl)
	})
	onForgetful(t, "a move opens", func(f forgetful) {
		from, _ := f.open()
		f.Flush()
		_, err := from.Mutex("job").TryLock(f.Context())
		expect(f.T, err, distlock.ErrUnavailable)
		move := locktest.Succeeds(distlock.Move(f.Context(), from, newSimulation().open(f.T)))(f)
		defer func() { must(f, move.Close()) }()
		must(f, move.Ping(f.Context()))
		f.waits(move, ttl)
	})
	onForgetful(t, "a Locker that notices late starts no other", func(f forgetful) {
		idle, _ := f.open()
		f.Flush()
		f.open()
		elapse(ttl)
		f.waits(idle, 0)
	})
	onForgetful(t, "a positive delay covers a store that looks new", func(f forgetful) {
		locker, _ := f.open(distlock.WithLockDelay(2 * ttl))
		f.waits(locker, 2*ttl)
	})
	onForgetful(t, "0 turns it off", func(f forgetful) {
		locker, link := f.open(distlock.WithLockDelay(0))
		f.NewEpoch()
		f.waits(locker, 0)
		equal(f.T, "requests for the marker", link.Count("marker"), 0)
	})
	onForgetful(t, "tokens rise after the counter is lost", func(f forgetful) {
		holder, _ := f.open()
		must(f, holder.RaiseTokens(f.Context(), 1<<60))
		token := locktest.Lock(f, holder, "job").Token()
		f.Flush()
		f.ResetCounters()
		other, _ := f.open()
		if next := f.waits(other, ttl).Token(); next <= token {
			f.Fatalf("token %d came after %d", next, token)
		}
	})
}

func TestLongTTLCountsOnlyWhileItMayBeHeld(t *testing.T) {
	const day = 24 * time.Hour
	for name, c := range map[string]struct {
		after func(*distlock.Locker, *distlock.Lease, *simstore.Link)
		want  time.Duration
	}{
		"held":   {func(*distlock.Locker, *distlock.Lease, *simstore.Link) { elapse(time.Hour) }, day},
		"closed": {func(job *distlock.Locker, _ *distlock.Lease, _ *simstore.Link) { _ = job.Close() }, ttl},
		"idle": {func(_ *distlock.Locker, lease *distlock.Lease, _ *simstore.Link) {
			_ = lease.Unlock(lease.Context())
			elapse(2 * time.Minute)
		}, ttl},
		"dead": {func(job *distlock.Locker, _ *distlock.Lease, link *simstore.Link) {
			link.Inject(simstore.Outage)
			_ = job.Close()
			elapse(day + 2*time.Minute)
		}, ttl},
	} {
		onForgetful(t, name, func(f forgetful) {
			job, link := f.open(distlock.WithTTL(day))
			c.after(job, locktest.Lock(f, job, "long"), link)
			link.Inject(simstore.Outage)
			f.NewEpoch()
			other, _ := f.open()
			_, err := other.Mutex("job").TryLock(f.Context())
			if err == nil || !strings.HasSuffix(err.Error(), "another "+c.want.String()) {
				f.Fatalf("got %v, want a grace period of %v", err, c.want)
			}
		})
	}
}
