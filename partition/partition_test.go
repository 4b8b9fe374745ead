package partition_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/simstore"
	"github.com/distlock/distlock/internal/testkit/testchild"
	"github.com/distlock/distlock/memlock"
	"github.com/distlock/distlock/partition"
)

const ttl, settled, groupLock = 30 * time.Second, 3 * time.Second, "distlock.partition/group"

func numbered(from, to int) (names []string) {
	for i := from; i < to; i++ {
		names = append(names, fmt.Sprint("name-", i))
	}
	return names
}

func elapse(span time.Duration) {
	time.Sleep(span)
	synctest.Wait()
}

// A fleet records who works on what, and fails the test if two overlap or a token does not rise.
type fleet struct {
	*testing.T
	url string
	// stopping is how long work takes to return once its context has ended.
	stopping time.Duration

	mu      sync.Mutex
	workers map[string]*member
	tokens  map[string]int64
	ended   map[string]time.Time
	starts  int
	maxIdle time.Duration
}

type member struct {
	*distlock.Locker
	leave context.CancelFunc
	done  chan error
}

func simulate(t *testing.T, test func(f *fleet)) {
	synctest.Test(t, func(t *testing.T) {
		test(&fleet{
			T: t, url: "mem://" + rand.Text(),
			workers: map[string]*member{}, tokens: map[string]int64{}, ended: map[string]time.Time{},
		})
	})
}

func (f *fleet) open() *distlock.Locker { return locktest.Open(f, f.url) }

func (f *fleet) run(locker *distlock.Locker, names []string, work func(context.Context, string) error) *member {
	ctx, leave := context.WithCancel(f.Context())
	m := &member{locker, leave, make(chan error, 1)}
	if work == nil {
		work = func(ctx context.Context, name string) error { return f.work(ctx, m, name) }
	}
	var running sync.WaitGroup
	running.Go(func() { m.done <- partition.Run(ctx, locker, "group", names, work) })
	f.Cleanup(running.Wait)
	return m
}

// join adds a member, at a time that puts its readings out of step with the others'.
func (f *fleet) join(names []string) *member {
	elapse(130 * time.Millisecond)
	return f.run(f.open(), names, nil)
}

func (f *fleet) work(ctx context.Context, m *member, name string) error {
	token, _ := distlock.TokenFrom(ctx, name)
	f.mu.Lock()
	if f.workers[name] != nil || token <= f.tokens[name] {
		f.Errorf("%s runs twice, or its token %d is not above %d", name, token, f.tokens[name])
	}
	if ended, moved := f.ended[name]; moved {
		f.maxIdle = max(f.maxIdle, time.Since(ended))
	}
	f.workers[name], f.tokens[name] = m, token
	f.starts++
	f.mu.Unlock()
	<-ctx.Done()
	time.Sleep(f.stopping)
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.workers, name)
	f.ended[name] = time.Now()
	return errors.New("interrupted")
}

// expect checks the sizes of the shares, in rising order, and returns how often work has started since the last call.
func (f *fleet) expect(after time.Duration, want ...int) (starts int) {
	f.Helper()
	elapse(after)
	f.mu.Lock()
	defer f.mu.Unlock()
	shares := map[*member]int{}
	for _, m := range f.workers {
		shares[m]++
	}
	if got := slices.Sorted(maps.Values(shares)); !slices.Equal(got, want) {
		f.Fatalf("the shares are %v, want %v", got, want)
	}
	starts, f.starts = f.starts, 0
	return starts
}

func (f *fleet) moved(got, want int) {
	f.Helper()
	if got != want {
		f.Errorf("%d names moved, want %d", got, want)
	}
}

// returned waits for the error of Run, and returns its text.
func (f *fleet) returned(m *member, want error) string {
	f.Helper()
	select {
	case err := <-m.done:
		if !errors.Is(err, want) {
			f.Errorf("Run returned %v, want %v", err, want)
		}
		return fmt.Sprint(err)
	case <-time.After(settled + f.stopping):
		f.Fatal("Run has not returned")
		return ""
	}
}

func TestRollingRestartMovesTheLeastAndLeavesNoNameIdle(t *testing.T) {
	simulate(t, func(f *fleet) {
		f.stopping = 200 * time.Millisecond
		names := numbered(0, 32)
		members := []*member{f.join(names)}
		f.moved(f.expect(settled, 32), 32)
		for _, shares := range [][]int{{16, 16}, {10, 11, 11}, {8, 8, 8, 8}} {
			members = append(members, f.join(names))
			f.moved(f.expect(settled, shares...), shares[0])
		}
		for _, old := range members { // the oldest, which publishes the plan, goes first
			old.leave()
			f.returned(old, context.Canceled)
			f.moved(f.expect(settled, 10, 11, 11), 8)
			f.join(names)
			f.moved(f.expect(settled, 8, 8, 8, 8), 8)
		}
		f.moved(f.expect(10*ttl, 8, 8, 8, 8), 0)
		if f.maxIdle > 0 {
			t.Errorf("a name was idle for %v", f.maxIdle)
		}
	})
}

func TestMembersThatStartTogetherSettle(t *testing.T) {
	simulate(t, func(f *fleet) {
		for range 10 {
			f.run(f.open(), numbered(0, 200), nil)
		}
		f.expect(settled, slices.Repeat([]int{20}, 10)...)
	})
}

func TestSpareMemberStandsBy(t *testing.T) {
	simulate(t, func(f *fleet) {
		names := []string{"b", "a", "b", "\xff\x00 \n"}
		first := f.join(names)
		for range 3 {
			f.join([]string{"a", "b", "\xff\x00 \n"})
		}
		f.expect(settled, 1, 1, 1)
		first.leave()
		f.moved(f.expect(settled, 1, 1, 1), 1)
	})
}

func TestDifferentLists(t *testing.T) {
	simulate(t, func(f *fleet) {
		old := []*member{f.join(numbered(0, 60)), f.join(numbered(0, 60))}
		f.expect(settled, 30, 30)
		f.join(numbered(30, 120))
		f.moved(f.expect(settled, 30, 30, 60), 60)
		f.join(numbered(30, 120))
		f.moved(f.expect(settled, 30, 30, 30, 30), 30)
		old[0].leave()
		f.expect(settled, 40, 40, 40)
		old[1].leave()
		f.expect(settled, 45, 45)
		for _, reader := range locktest.Succeeds(f.open().Inspect(f.Context(), groupLock))(f).Holders {
			if strings.HasPrefix(reader.Owner, "list") {
				t.Fatal("a list is still published, although all are the same")
			}
		}
	})
}

func TestNameIsKeptUntilItsWorkHasReturned(t *testing.T) {
	simulate(t, func(f *fleet) {
		f.stopping = 3 * ttl
		first := f.join(numbered(0, 4))
		f.expect(settled, 4)
		f.join(numbered(0, 4))
		f.expect(2*ttl, 4)
		f.expect(2*ttl, 2, 2)
		first.leave()
		if f.expect(2*ttl, 2, 2); len(first.done) > 0 {
			t.Error("Run returned before work had")
		}
		f.expect(2*ttl, 4)
	})
}

func TestLoneMemberStopsAtOnceAndLeavesNothing(t *testing.T) {
	simulate(t, func(f *fleet) {
		m := f.join(numbered(0, 4))
		f.expect(settled, 4)
		m.leave()
		f.expect(0)
		if err := f.returned(m, context.Canceled); !strings.Contains(err, "interrupted") {
			t.Errorf("%v lacks the last error of work", err)
		}
		for line, err := range m.List(f.Context(), "") {
			t.Errorf("%s is left: %v", line.Name, err)
		}
	})
}

func TestBadInput(t *testing.T) {
	locker, long := locktest.Open(t, "mem://"), strings.Repeat("x", 1025)
	for group, lists := range map[string][][]string{"": {{"a"}}, long[:1001]: {{"a"}}, "group": {nil, {"a", ""}, {long}}} {
		for _, names := range lists {
			if err := partition.Run(t.Context(), locker, group, names, nil); !errors.Is(err, distlock.ErrInvalidName) {
				t.Errorf("%.10q, %.10q: %v", group, names, err)
			}
		}
	}
}

func TestWorkThatReturnsNilIsCalledAgainUnderTheSameLease(t *testing.T) {
	simulate(t, func(f *fleet) {
		tokens := make(chan int64, 100)
		f.run(f.open(), []string{"a"}, func(ctx context.Context, name string) error {
			token, _ := distlock.TokenFrom(ctx, name)
			tokens <- token
			return nil
		})
		first := <-tokens
		if elapse(2 * time.Second); len(tokens) != 4 || <-tokens != first {
			t.Errorf("%d more calls in 2 s, or another token", len(tokens))
		}
	})
}

func TestFirstErrorOfWorkEndsRun(t *testing.T) {
	for _, failure := range []error{errors.New("bad item"), context.Canceled, distlock.ErrLost} {
		simulate(t, func(f *fleet) {
			f.join(numbered(0, 4))
			f.expect(settled, 4)
			var first sync.Once
			m := f.run(f.open(), numbered(0, 4), func(ctx context.Context, _ string) (err error) {
				if first.Do(func() { err = failure }); err == nil {
					<-ctx.Done()
					err = errors.New("second")
				}
				return err
			})
			if err := f.returned(m, failure); !strings.Contains(err, `"name-`) || strings.Contains(err, "second") {
				t.Errorf("got %v", err)
			}
			f.expect(settled, 4)
		})
	}
}

func TestPanicOfWorkEndsTheProgram(t *testing.T) {
	if testchild.Part() != nil {
		t.Fatal(partition.Run(t.Context(), locktest.Open(t, "mem://"), "group", []string{"a"},
			func(context.Context, string) error { panic("bad item") }))
	}
	t.Parallel()
	if output, err := testchild.Command(t, "child").CombinedOutput(); err == nil || !strings.Contains(string(output), "panic: bad item") {
		t.Errorf("got %v, and:\n%s", err, output)
	}
}

func TestCloseAndShutdownEndRun(t *testing.T) {
	simulate(t, func(f *fleet) {
		a, b := f.join(numbered(0, 6)), f.join(numbered(0, 6))
		f.join(numbered(0, 6))
		f.expect(settled, 2, 2, 2)
		began := time.Now()
		locktest.Must(f, errors.Join(a.Close(), b.Shutdown(f.Context())))
		if took := time.Since(began); took > 0 {
			t.Errorf("they took %v", took)
		}
		f.returned(a, distlock.ErrClosed)
		f.returned(b, distlock.ErrClosed)
		f.expect(time.Second, 6)
		f.returned(f.run(a.Locker, numbered(0, 6), nil), distlock.ErrClosed)
	})
}

func TestLostLocksAreTakenAgain(t *testing.T) {
	simulate(t, func(f *fleet) {
		m := f.join(numbered(0, 6))
		f.join(numbered(0, 6))
		f.expect(settled, 3, 3)
		memlock.Lose(m.Locker, groupLock)
		f.moved(f.expect(ttl, 3, 3), 0)
		memlock.Lose(m.Locker, "name-1")
		f.moved(f.expect(ttl, 3, 3), 1)
		f.join(numbered(0, 6))
		f.moved(f.expect(settled, 2, 2, 2), 2)
	})
}

func TestOutagesAndRefusals(t *testing.T) {
	simulate(t, func(f *fleet) {
		names, refused, late := numbered(0, 6), f.open(), f.open()
		memlock.Fail(refused, simstore.ErrDenied)
		f.returned(f.run(refused, names, nil), simstore.ErrDenied)

		m := f.join(names)
		memlock.Fail(late, distlock.ErrUnavailable)
		f.run(late, names, nil)
		f.expect(ttl, 6)
		memlock.Fail(late, nil)
		f.expect(2*settled, 3, 3)

		// A member that has been served outlasts a refusal, although the other takes its names meanwhile.
		memlock.Fail(m.Locker, simstore.ErrDenied)
		memlock.Lose(m.Locker, groupLock)
		elapse(ttl)
		memlock.Fail(m.Locker, nil)
		f.expect(ttl, 3, 3)
	})
}

func TestCrashTakesOneTTLAndAnIdleGroupIsQuiet(t *testing.T) {
	simulate(t, func(f *fleet) {
		store, links := simstore.NewQueues(0), []*simstore.Link{{}, {}, {}}
		for _, link := range links {
			elapse(time.Second)
			f.run(locktest.New(f, store.Connector(link)), numbered(0, 12), nil)
		}
		f.expect(ttl, 4, 4, 4)
		others := func() int { return links[0].Count() - links[0].Count("renew", "inspect") }
		before, reads := others(), links[0].Count("inspect")
		elapse(time.Minute)
		if reads = links[0].Count("inspect") - reads; others() != before || reads != 120 {
			t.Errorf("an idle minute took %d reads and %d other requests", reads, others()-before)
		}
		links[0].Inject(simstore.Stall)
		f.moved(f.expect(ttl+500*time.Millisecond, 6, 6), 4)
		links[0].Heal()
		f.moved(f.expect(ttl, 4, 4, 4), 4)
	})
}

type lacking struct {
	driver.Driver
	remove func(*driver.Info)
}

func (l lacking) Info() driver.Info {
	info := l.Driver.Info()
	l.remove(&info)
	return info
}

func TestStoreWithoutReadersOrInspection(t *testing.T) {
	for _, remove := range []func(*driver.Info){
		func(info *driver.Info) { info.Guarantees.Readers = false },
		func(info *driver.Info) { info.Inspector = nil },
	} {
		simulate(t, func(f *fleet) {
			locker := locktest.New(f, func(ctx context.Context, config driver.Config) (driver.Driver, error) {
				whole, err := simstore.NewQueues(0).Connector(new(simstore.Link))(ctx, config)
				return lacking{whole, remove}, err
			})
			f.returned(f.run(locker, []string{"a"}, nil), errors.ErrUnsupported)
			f.moved(f.expect(0), 0)
		})
	}
}

func TestCrashOfAnyMemberTakesOneTTL(t *testing.T) {
	for victim := range 3 {
		simulate(t, func(f *fleet) {
			members := []*member{f.join(numbered(0, 12)), f.join(numbered(0, 12)), f.join(numbered(0, 12))}
			f.expect(settled, 4, 4, 4)
			memlock.Cut(members[victim].Locker)
			f.expect(ttl-time.Second, 4, 4)
			f.moved(f.expect(1500*time.Millisecond, 6, 6), 4)
		})
	}
}
