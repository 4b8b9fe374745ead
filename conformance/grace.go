package conformance

import (
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/timing"
)

var gracePeriod = property{"GracePeriod", []check{
	{"HolderThatIsCutOff", partitions, func(f *fixture) {
		f.needForget()
		a, b := f.openShortTTL(), f.openShortTTL()
		lease := f.lock(a, name)
		a.link.Blackhole()
		f.must(f.Forget(f.Context(), f.prefix))
		next := f.awaitGrant(f.start(f.Context(), b), f.recovery()+prompt)
		if lease.Context().Err() == nil {
			f.Fatal("the lock passed on before its holder was told")
		}
		f.expectRising(lease.Token(), next.Token())
	}},
	{"HolderObjectsToANewProcess", partitions, func(f *fixture) {
		f.needForget()
		f.lock(f.open(), name)
		f.must(f.Forget(f.Context(), f.prefix))
		b, err := distlock.Open(f.Context(), f.URL, distlock.WithTTL(f.TTL), distlock.WithPrefix(f.prefix))
		f.must(err)
		defer func() { _ = b.Close() }()
		if _, err = b.Mutex(name).TryLock(f.Context()); err == nil {
			timing.Miss(f.T, "the holder did not object in time")
		}
		f.expect("TryLock", err, distlock.ErrUnavailable, distlock.ErrLocked)
		f.must(b.Ping(f.Context()))
	}},
	{"NewPrefix", partitions, func(f *fixture) {
		f.needForget()
		began := time.Now()
		a, err := distlock.Open(f.Context(), f.URL, distlock.WithPrefix(f.prefix))
		f.must(err)
		defer func() { _ = a.Close() }()
		f.unlock(f.take(a.Mutex(name).TryLock))
		if time.Since(began) > prompt {
			timing.Miss(f.T, "the first lock took %v", time.Since(began))
		}
	}},
}}

func (f *fixture) needForget() {
	if f.Forget == nil {
		f.Skip("the harness has no Forget")
	}
}
