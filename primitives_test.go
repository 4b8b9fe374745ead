package distlock_test

import (
	"context"
	"errors"
	"math"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/simstore"
)

// queueOn starts lock and returns once it holds or waits.
func queueOn(ctx context.Context, lock func(context.Context) (*distlock.Lease, error)) <-chan locktest.Outcome {
	result := make(chan locktest.Outcome, 1)
	go func() {
		lease, err := lock(ctx)
		result <- locktest.Outcome{Lease: lease, Err: err}
	}()
	synctest.Wait()
	return result
}

func TestReadersDoNotOvertakeWritersThatWaitInTheirLocker(t *testing.T) {
	simulate(t, func(t *testing.T, _ *simulation, locker *distlock.Locker) {
		ctx, rw := t.Context(), locker.RWMutex("job")
		lease := locktest.Succeeds(rw.RLock(ctx))(t)
		order := []<-chan locktest.Outcome{queueOn(ctx, rw.Lock), queueOn(ctx, rw.Lock), queueOn(ctx, rw.RLock), queueOn(ctx, rw.Lock)}
		for i, next := range order {
			elapse(time.Second)
			for _, later := range order[i:] {
				equal(t, "early grants", len(later), 0)
			}
			must(t, lease.Unlock(ctx))
			lease = locktest.Granted(t, next, time.Millisecond)
		}
		must(t, lease.Unlock(ctx))
		equal(t, "what the Locker remembers", locker.Remembered(), 0)
	})
}

func TestHandoffDoesNotSkipAReader(t *testing.T) {
	for _, writersFirst := range []int{0, 1} {
		simulate(t, func(t *testing.T, _ *simulation, locker *distlock.Locker) {
			ctx, rw := t.Context(), locker.RWMutex("job")
			lease := locktest.Lock(t, locker, "job")
			var order []<-chan locktest.Outcome
			for range writersFirst {
				order = append(order, queueOn(ctx, rw.Lock))
			}
			for _, next := range append(order, queueOn(ctx, rw.RLock), queueOn(ctx, rw.Lock)) {
				must(t, lease.Unlock(ctx))
				lease = locktest.Granted(t, next, time.Nanosecond)
			}
		})
	}
}

func TestWriterDoesNotInheritAPlaceAheadOfAnEarlierReader(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		holder, rw := locktest.Lock(t, store.open(t), "job"), locker.RWMutex("job")
		store.Inject(fault{Back: time.Millisecond})
		queueOn(locktest.Within(t, time.Second), rw.Lock)
		reader, writer := queueOn(t.Context(), rw.RLock), queueOn(t.Context(), rw.Lock)
		elapse(2 * time.Second)
		must(t, holder.Unlock(t.Context()))
		must(t, locktest.Granted(t, reader, time.Second).Unlock(t.Context()))
		locktest.Granted(t, writer, time.Second)
	})
}

func TestMoreReadersThanPlacesInTheStoreAllGoIn(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		writer := locktest.Lock(t, store.open(t), "job")
		var readers []<-chan locktest.Outcome
		for range 100 {
			readers = append(readers, queueOn(t.Context(), locker.RWMutex("job").RLock))
		}
		equal(t, "claims", store.Claims(), 1+32)
		must(t, writer.Unlock(t.Context()))
		for _, reader := range readers {
			locktest.Granted(t, reader, time.Millisecond)
		}
	})
}

func TestLongQueueForPermitsIsNoOutage(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		store.Inject(fault{There: time.Second}, "try")
		semaphore := locker.Semaphore("job", 100)
		for range 50 {
			queueOn(t.Context(), semaphore.Lock)
		}
		_, err := semaphore.TryLock(t.Context())
		expect(t, err, distlock.ErrLocked, distlock.ErrUnavailable)
		elapse(2 * time.Minute)

		queueOn(t.Context(), semaphore.Lock)
		locktest.Granted(t, queueOn(t.Context(), semaphore.TryLock), 3*time.Second)
		queueOn(t.Context(), semaphore.Lock)
		store.Inject(simstore.Stall, "try")
		_, err = semaphore.TryLock(t.Context())
		expect(t, err, distlock.ErrUnavailable, distlock.ErrLocked)
	})
}

func TestBadArgumentsAreReportedByLock(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		for want, mutexes := range map[string][]distlock.Mutex{
			"give 1 to":    {locker.Semaphore("job", 0), locker.Semaphore("job", -1), locker.Semaphore("job", math.MaxInt)},
			"1025 bytes":   {locker.Mutex(strings.Repeat("n", 1025))},
			"at least one": {locker.MultiMutex(nil)},
			"0 bytes":      {locker.MultiMutex([]string{"job", ""}), locker.Semaphore("", 1), locker.RWMutex("")},
		} {
			for _, mutex := range mutexes {
				if _, err := mutex.Lock(t.Context()); err == nil || !strings.Contains(err.Error(), want) {
					t.Errorf("got %v, want %q", err, want)
				}
			}
		}
		equal(t, "requests", store.Count("try"), 0)
	})
}

func TestOneWaitBoundsAllTheNames(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		other := store.open(t)
		first := locktest.Lock(t, other, "a")
		locktest.Lock(t, other, "b")
		time.AfterFunc(3*time.Second, func() { _ = first.Unlock(t.Context()) })
		began := time.Now()
		_, err := locker.MultiMutex([]string{"b", "a"}, distlock.WithWait(5*time.Second)).Lock(t.Context())
		expect(t, err, distlock.ErrLocked)
		equal(t, "the wait", time.Since(began), 5*time.Second)
		equal(t, "claims", store.Claims(), 1)
	})
}

func TestNameThatIsLostWhileAnotherIsAwaitedIsTakenAgain(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		other := store.open(t)
		blocker := locktest.Lock(t, other, "b")
		waiter := queueOn(t.Context(), locker.MultiMutex([]string{"a", "b"}).Lock)
		store.Drop("a")
		between := locktest.Cycle(t, other, "a")
		elapse(ttl / 2)
		must(t, blocker.Unlock(t.Context()))
		lease := locktest.Granted(t, waiter, time.Millisecond)
		for name, want := range map[string]int64{"a": between + 64, "b": blocker.Token() + 64} { // each name counts on its own
			token, _ := distlock.TokenFrom(lease.Context(), name)
			equal(t, "the token of "+name, token, want)
		}
		equal(t, "the lease's own token", lease.Token(), 0)
		must(t, lease.Context().Err())
	})
}

func TestMaxHoldOfSeveralNamesCountsFromTheLast(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		blocker := locktest.Lock(t, store.open(t), "b")
		waiter := queueOn(t.Context(), locker.MultiMutex([]string{"a", "b"}, distlock.WithMaxHold(time.Minute)).Lock)
		elapse(time.Hour)
		must(t, blocker.Unlock(t.Context()))
		lease, began := locktest.Granted(t, waiter, time.Millisecond), time.Now()
		<-lease.Context().Done()
		equal(t, "the hold", time.Since(began), time.Minute)
		expect(t, lease.Unlock(t.Context()), distlock.ErrLost)
		equal(t, "claims", store.Claims(), 0)
	})
}

func TestSeveralNamesDoNotWaitForRoomThatTheyTakeUp(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		store.Room = 2
		_, err := locker.MultiMutex([]string{"a", "b", "c"}).Lock(t.Context())
		expect(t, err, distlock.ErrCapacity)
		equal(t, "claims", store.Claims(), 0)
	})
}

func TestLeadOutlivesAnOutageAndEndsWithItsFunctionsError(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		terms, retired := 0, errors.New("retired")
		err := locker.Lead(t.Context(), "job", func(ctx context.Context) error {
			if terms++; terms == 3 {
				return retired
			}
			store.Inject(simstore.Outage)
			time.AfterFunc(10*ttl, store.Heal)
			<-ctx.Done()
			return ctx.Err()
		})
		expect(t, err, retired, distlock.ErrLost, context.Canceled)
		equal(t, "terms", terms, 3)
	})
}

func TestLeadRenewsWhileItsFunctionWindsUp(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		ctx, shutDown := context.WithCancel(t.Context())
		var successor <-chan locktest.Outcome
		err := locker.Lead(ctx, "job", func(ctx context.Context) error {
			successor = queue(t.Context(), store.open(t), "job")
			shutDown()
			<-ctx.Done()
			elapse(10 * ttl)
			equal(t, "successors", len(successor), 0)
			return nil
		})
		expect(t, err, context.Canceled, distlock.ErrLost)
		locktest.Granted(t, successor, time.Millisecond)
	})
}

func TestCloseEndsLead(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		time.AfterFunc(time.Second, func() { _ = locker.Close() })
		expect(t, locker.Lead(t.Context(), "job", func(ctx context.Context) error { <-ctx.Done(); return nil }), distlock.ErrClosed)
		equal(t, "claims", store.Claims(), 0)
	})
}

func TestSeveralNamesAreTakenAllOrNoneAndLostTogether(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		other, names := store.open(t), []string{"z", "job", "a", "z"}
		blocker := locktest.Lock(t, other, "job")
		_, err := locker.MultiMutex(names).TryLock(t.Context())
		expect(t, err, distlock.ErrLocked)
		equal(t, "claims after a refusal", store.Claims(), 1)
		time.AfterFunc(ttl, func() { _ = blocker.Unlock(t.Context()) })
		lease := locktest.Succeeds(locker.MultiMutex(names).Lock(t.Context()))(t)
		for _, name := range names {
			token, _ := distlock.TokenFrom(lease.Context(), name)
			equal(t, "the token of "+name, token, locktest.Succeeds(other.Inspect(t.Context(), name))(t).Holders[0].Token)
		}
		store.Drop("job")
		elapse(ttl / 3)
		expect(t, context.Cause(lease.Context()), distlock.ErrLost)
		elapse(ttl)
		equal(t, "claims after a loss with no Unlock", store.Claims(), 0)
		expect(t, lease.Unlock(t.Context()), distlock.ErrLost)
	})
}

func TestSeveralNamesInOppositeOrdersDoNotDeadlock(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, _ *distlock.Locker) {
		var callers sync.WaitGroup
		defer callers.Wait()
		for _, names := range [][]string{{"a", "b"}, {"b", "a"}} {
			link := new(simstore.Link)
			link.Inject(fault{There: time.Millisecond}) // so each has its first name before either asks for its second
			mutex := locktest.New(t, store.Connector(link)).MultiMutex(names, distlock.WithWait(ttl))
			callers.Go(func() { must(t, locktest.Succeeds(mutex.Lock(t.Context()))(t).Unlock(t.Context())) })
		}
	})
}

func TestCancelledLockAsksNothing(t *testing.T) {
	simulate(t, func(t *testing.T, store *simulation, locker *distlock.Locker) {
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		_, err := locker.Mutex("free").Lock(ctx)
		expect(t, err, context.Canceled, distlock.ErrUnavailable, distlock.ErrLocked)
		equal(t, "requests", store.Count(), 0)
	})
}
