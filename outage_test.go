package distlock_test

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/simstore"
)

// outages records what a Locker says about them, in its log and to its hook.
type outages struct {
	mu   sync.Mutex
	said []string
}

func (o *outages) Write(line []byte) (int, error) {
	if text := string(line); strings.Contains(text, "the store is unavailable") || strings.Contains(text, "has recovered") {
		o.add(strings.Fields(text)[1])
	}
	return len(line), nil
}

func (o *outages) add(word string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.said = append(o.said, word)
}

func (o *outages) open(t *testing.T, connect locktest.Connect, options ...distlock.Option) *distlock.Locker {
	return locktest.New(t, connect, append(options, distlock.WithLogger(slog.New(slog.NewTextHandler(o, nil))),
		distlock.WithHook(func(_ context.Context, event distlock.Event) {
			if event.Kind == distlock.EventUnavailable && event.Err != nil || event.Kind == distlock.EventRecovered && event.Duration > 0 {
				o.add(event.Kind.String())
			}
		}))...)
}

func (o *outages) within(t *testing.T, span time.Duration, want string) {
	t.Helper()
	elapse(span)
	o.mu.Lock()
	defer o.mu.Unlock()
	equal(t, "the Locker said", strings.Join(o.said, " "), want)
	o.said = nil
}

const outageBegan, outageEnded = "level=WARN EventUnavailable", "level=INFO EventRecovered"

func TestOutageIsReportedOnceAtEachEnd(t *testing.T) {
	for name, use := range map[string]func(context.Context, *distlock.Locker){
		"follower": func(ctx context.Context, l *distlock.Locker) { _ = l.Lead(ctx, "taken", nil) },
		"holder":   func(ctx context.Context, l *distlock.Locker) { _, _ = l.Mutex("free").Lock(ctx) },
		"watcher": func(ctx context.Context, l *distlock.Locker) {
			for line, err := range l.Watch(ctx, "taken") {
				t.Log(len(line.Holders), err)
			}
		},
		"prober": func(ctx context.Context, l *distlock.Locker) {
			for ; ctx.Err() == nil; time.Sleep(time.Second) {
				_ = l.Ping(ctx)
			}
		},
	} {
		for _, f := range []fault{simstore.Outage, simstore.Stall} {
			t.Run(name, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					store, o := newSimulation(), new(outages)
					locktest.Lock(t, store.open(t), "taken")
					var using sync.WaitGroup
					t.Cleanup(using.Wait)
					locker := o.open(t, store.Connector(store.Link))
					using.Go(func() { use(t.Context(), locker) })
					o.within(t, ttl+time.Second, "")
					store.Inject(f)
					o.within(t, ttl*2/3, outageBegan)
					o.within(t, 2*ttl, "")
					store.Heal()
					o.within(t, ttl, outageEnded)
				})
			})
		}
	}
}

func TestOnlyAnOutageIsReportedAsOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, o := newSimulation(), new(outages)
		store.Forgetful = true
		locker := o.open(t, store.Connector(store.Link))
		store.InjectOnce(simstore.Outage, "try")
		locktest.Lock(t, locker, "held")
		store.InjectOnce(simstore.Refusal, "try")
		_, err := locker.Mutex("job").TryLock(t.Context())
		expect(t, err, simstore.ErrDenied)
		store.InjectOnce(simstore.Stall, "try")
		_, err = locker.Mutex("job").Lock(locktest.Within(t, time.Millisecond))
		expect(t, err, context.DeadlineExceeded)
		store.NewEpoch()
		locktest.InGrace(t, locker, "job")
		o.within(t, 2*ttl, "")
	})
}

func TestOutageLastsWhileAnyClaimFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, o := newSimulation(), new(outages)
		locker := o.open(t, store.Connector(store.Link))
		locktest.Lock(t, locker, "renewed")
		store.Inject(simstore.Outage, "try")
		waiter := queue(t.Context(), locker, "job")
		o.within(t, 2*ttl, outageBegan)
		store.Heal()
		locktest.Granted(t, waiter, time.Second)
		o.within(t, 0, outageEnded)
	})
}

func TestOutageLastsWhileAWatchFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, o := newSimulation(), new(outages)
		locker := o.open(t, store.Connector(store.Link))
		locktest.Lock(t, locker, "renewed")
		store.Inject(simstore.Outage, "inspect")
		ctx, stop := context.WithCancel(t.Context())
		go func() {
			for line, err := range locker.Watch(ctx, "job") {
				t.Log(len(line.Holders), err)
			}
		}()
		o.within(t, 2*ttl, outageBegan)
		stop()
		o.within(t, ttl, outageEnded)
	})
}

func TestEventKindPrintsItsName(t *testing.T) {
	got := fmt.Sprint(distlock.EventWaiting, distlock.EventReleased, distlock.EventKind(0), distlock.EventRecovered+1)
	equal(t, "the names", got, "EventWaiting EventReleased EventKind(0) EventKind(9)")
}

func TestPingOfALazyLockerReportsThatItCannotConnect(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, o := newSimulation(), new(outages)
		down := true
		locker := o.open(t, func(ctx context.Context, config driver.Config) (driver.Driver, error) {
			if down {
				return nil, distlock.ErrUnavailable
			}
			return store.Connector(store.Link)(ctx, config)
		}, distlock.WithLazyConnect())
		expect(t, locker.Ping(t.Context()), distlock.ErrUnavailable)
		o.within(t, ttl, outageBegan)
		down = false
		must(t, locker.Ping(t.Context()))
		o.within(t, 0, outageEnded)
	})
}
