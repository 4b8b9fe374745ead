package locktest

import (
	"context"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/once"
)

// StoreOneOfEach calls look while the store has a reader of "reader", one of three
// permits of "permit", the result "value" under "done/1" for an hour, and a function running for "running".
func StoreOneOfEach(t testing.TB, locker *distlock.Locker, look func()) {
	t.Helper()
	ctx := Within(t, Timeout)
	UnlockAtClose(Succeeds(locker.RWMutex("reader").RLock(ctx))(t))
	UnlockAtClose(Succeeds(locker.Semaphore("permit", 3).Lock(ctx))(t))
	Succeeds(once.Do(ctx, locker, "done/1", time.Hour, func(context.Context) ([]byte, error) { return []byte("value"), nil }))(t)
	Succeeds(once.Do(ctx, locker, "running", time.Hour, func(context.Context) ([]byte, error) { look(); return nil, nil }))(t)
}

// Matches checks that each text is matched whole by the pattern in its place.
func Matches(t testing.TB, texts []string, patterns ...string) {
	t.Helper()
	if !slices.EqualFunc(texts, patterns, func(text, pattern string) bool { return regexp.MustCompile("^" + pattern + "$").MatchString(text) }) {
		t.Errorf("got\n%q\nwant\n%q", texts, patterns)
	}
}
