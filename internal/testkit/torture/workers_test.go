package torture

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/simstore"
	"github.com/distlock/distlock/partition"
)

const (
	// quickName changes hands all the time, and slowName is held for long enough to need renewal.
	quickName, slowName = "quick", "slow"
	// The others are held for a while, by readers and writers, by permits, and through Lead.
	sharedName, permitsName, leaderName = "shared", "permits", "leader"
	permits                             = 2
)

// Two of these are taken at once.
var pairedNames = []string{"left", "middle", "right"}

// The clients share these through package partition. There are enough for each to get one.
var partitionNames = []string{"part-0", "part-1", "part-2", "part-3"}

// namesIn lists the names that clients of such a store work on.
func namesIn(g distlock.Guarantees) []string {
	names := append([]string{quickName, slowName, leaderName}, pairedNames...)
	if g.Readers {
		names = append(names, sharedName)
	}
	if g.Permits {
		names = append(names, permitsName)
	}
	if g.Readers && g.Inspection {
		names = append(names, partitionNames...)
	}
	return names
}

// A report is a write to the resource, or a failure.
type report struct {
	Name  string
	Token int64
	// Shared marks a reader or a permit, which has no token and writes nothing.
	Shared bool
	// Asked is before Lock was called, Granted after it returned, and Live
	// before the lease's context was last seen to be alive.
	Asked, Granted, Live time.Duration
	// Lost marks a lease that did not last. Only an exact workload sets it.
	Lost    bool
	Failure string
}

// A workload takes locks with every primitive, writes and unlocks, until it is stopped.
type workload struct {
	ttl, step time.Duration // step is how long a quick write takes
	now       func() time.Duration
	say       func(report)
	// exact is set on fake time. A call must then return when its context ends, and a
	// holder that is told of a loss works on for the whole tenth of the TTL that it has.
	exact    bool
	impaired atomic.Bool
}

// An attempt is one turn of one of a workload's goroutines.
type attempt func(context.Context, *rand.Rand) error

func upTo(random *rand.Rand, limit time.Duration) time.Duration {
	return time.Duration(random.Int64N(int64(limit)))
}

// A bid is one way to ask for some names.
type bid struct {
	distlock.Mutex
	names  []string
	shared bool
}

type reader struct{ distlock.RWMutex }

func (r reader) Lock(ctx context.Context) (*distlock.Lease, error)    { return r.RLock(ctx) }
func (r reader) TryLock(ctx context.Context) (*distlock.Lease, error) { return r.TryRLock(ctx) }

// start repeats each attempt in a goroutine of its own.
func (w *workload) start(locker *distlock.Locker, seed uint64, more ...attempt) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var workers sync.WaitGroup
	for i, next := range append(w.attempts(locker), more...) {
		workers.Go(func() {
			for random := rand.New(rand.NewPCG(seed, uint64(i))); ctx.Err() == nil; time.Sleep(upTo(random, 8*w.step)) {
				if err := next(ctx, random); !isExpected(err) {
					w.say(report{Failure: err.Error()})
				}
			}
		})
	}
	return func() { cancel(); workers.Wait() }
}

func (w *workload) attempts(locker *distlock.Locker) []attempt {
	asking := func(choose func(*rand.Rand, distlock.LockOption) bid) attempt {
		return func(ctx context.Context, random *rand.Rand) error {
			limit, limited := distlock.WithWait(upTo(random, 20*w.ttl)), random.IntN(10) == 0
			if limited {
				limit = distlock.WithMaxHold(1 + upTo(random, w.ttl/3))
			}
			return w.ask(ctx, choose(random, limit), random, limited)
		}
	}
	alone := func(name string) attempt {
		return asking(func(_ *rand.Rand, limit distlock.LockOption) bid {
			return bid{locker.Mutex(name, limit), []string{name}, false}
		})
	}
	attempts := []attempt{
		alone(quickName), alone(quickName), alone(slowName),
		asking(func(random *rand.Rand, limit distlock.LockOption) bid {
			order := random.Perm(len(pairedNames))
			names := []string{pairedNames[order[0]], pairedNames[order[1]]}
			return bid{locker.MultiMutex(names, limit), names, false}
		}),
		func(ctx context.Context, random *rand.Rand) error {
			asked := w.now()
			return locker.Lead(ctx, leaderName, func(term context.Context) error {
				w.hold(ctx, term, bid{names: []string{leaderName}}, asked, random, false)
				asked = w.now()
				return nil
			})
		},
	}
	if locker.Guarantees().Readers {
		either := asking(func(random *rand.Rand, limit distlock.LockOption) bid {
			if random.IntN(4) == 0 {
				return bid{locker.RWMutex(sharedName, limit), []string{sharedName}, false}
			}
			return bid{reader{locker.RWMutex(sharedName, limit)}, []string{sharedName}, true}
		})
		attempts = append(attempts, either, either)
	}
	if locker.Guarantees().Permits {
		permit := asking(func(_ *rand.Rand, limit distlock.LockOption) bid {
			return bid{locker.Semaphore(permitsName, permits, limit), []string{permitsName}, true}
		})
		attempts = append(attempts, permit, permit)
	}
	if locker.Guarantees().Readers && locker.Guarantees().Inspection {
		attempts = append(attempts, func(ctx context.Context, random *rand.Rand) error { return w.partake(ctx, locker, random) })
	}
	return attempts
}

// partake is a member of the group for a while, and writes under each name of its share until it is told to stop.
func (w *workload) partake(ctx context.Context, locker *distlock.Locker, random *rand.Rand) error {
	ctx, leave := context.WithTimeout(ctx, 3*w.ttl+upTo(random, 6*w.ttl))
	defer leave()
	asked := w.now()
	return partition.Run(ctx, locker, "torture", partitionNames, func(term context.Context, name string) error {
		w.hold(term, term, bid{names: []string{name}}, asked, nil, false)
		return nil
	})
}

func (w *workload) ask(ctx context.Context, b bid, random *rand.Rand, limited bool) error {
	take, timeout := b.Lock, 4*w.ttl
	switch random.IntN(10) {
	case 0:
		take = b.TryLock
	case 1:
		timeout = upTo(random, 20*time.Millisecond) // often cancelled in flight
	}
	bounded := func(what string, call func(context.Context) error) error {
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		began := w.now()
		err := call(ctx)
		if took := w.now() - began; w.exact && took > timeout {
			return fmt.Errorf("%s took %v of %v", what, took, timeout)
		}
		return err
	}
	var lease *distlock.Lease
	asked := w.now()
	if err := bounded("Lock", func(ctx context.Context) (err error) { lease, err = take(ctx); return err }); err != nil {
		return err
	}
	w.hold(ctx, lease.Context(), b, asked, random, limited)
	lost := lease.Context().Err() != nil
	err := bounded("Unlock", lease.Unlock)
	if lost && !errors.Is(err, distlock.ErrLost) {
		return errors.New(fmt.Sprint("the Unlock of a lost lease returned ", err))
	}
	return err
}

func isExpected(err error) bool {
	return slices.ContainsFunc([]error{
		nil, distlock.ErrLocked, distlock.ErrLost, distlock.ErrUnavailable, context.DeadlineExceeded, context.Canceled, simstore.ErrDenied,
	}, func(expected error) bool { return errors.Is(err, expected) })
}

// hold writes for as long as the lease says that it may. Only a quick holder lets go during its
// own fault, so the others have to be told. limited says that the lease has a maximum hold.
func (w *workload) hold(ctx, lease context.Context, b bid, asked time.Duration, random *rand.Rand, limited bool) {
	write := report{Shared: b.shared, Asked: asked, Granted: w.now()}
	writeAll := func() {
		for _, write.Name = range b.names {
			write.Token, _ = distlock.TokenFrom(lease, write.Name)
			w.say(write)
		}
	}
	span, pause := w.ttl/3, 10*w.step
	switch b.names[0] {
	case quickName:
		span, pause = 15*time.Millisecond, w.step
	case slowName:
		span, pause = w.ttl*3/2, 4*w.step
	}
	if w.exact {
		defer func() {
			if errors.Is(context.Cause(lease), distlock.ErrLost) {
				write.Lost = !limited
				time.Sleep(w.ttl/10 - time.Microsecond)
			}
			write.Live = w.now() - 1 // the next lease may begin at this very instant
			writeAll()
		}()
	}
	until := time.Duration(math.MaxInt64)
	if !slices.Contains(partitionNames, b.names[0]) {
		until = w.now() + upTo(random, span)
	}
	for write.Live = w.now(); lease.Err() == nil; write.Live = w.now() {
		work := pause // a freeze during the work makes the write stale
		if left := until - w.now(); left > 0 {
			work = min(work, left)
		}
		select {
		case <-time.After(work):
		case <-lease.Done():
		}
		writeAll()
		if ctx.Err() != nil || w.now() >= until && (write.Name == quickName || !w.impaired.Load()) {
			return
		}
	}
}
