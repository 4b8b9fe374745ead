package gocronlock_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/distlock/distlock"
	_ "github.com/distlock/distlock/filelock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/pglock"
	_ "github.com/distlock/distlock/redislock"
)

func TestStoreThatRefusesTheJobsName(t *testing.T) {
	run := func(t *testing.T, url string, option distlock.Option) {
		job := "reports/" + t.Name()
		first, second := adapt(t, locktest.Open(t, url, option)), adapt(t, locktest.Open(t, url, option))
		running := locktest.Succeeds(first.Lock(t.Context(), job))(t)
		for _, why := range []string{"this tick has started", "the job is still running"} {
			if _, err := second.Lock(t.Context(), job); !errors.Is(err, distlock.ErrLocked) {
				t.Fatalf("%s: got %v", why, err)
			}
		}
		locktest.Must(t, running.Unlock(t.Context()))
		startJob(t, second, job)
	}
	t.Run("files", func(t *testing.T) { run(t, "file://"+t.TempDir(), distlock.WithPrefix("")) })
	url := testserver.PostgresURL(testserver.Postgres(t).Address)
	t.Run("an empty prefix", func(t *testing.T) { run(t, url, distlock.WithPrefix("")) })
	t.Run("WithKeys", func(t *testing.T) {
		run(t, url, pglock.WithKeys(func(name string) (int64, error) { return 0, fmt.Errorf("%q has no key", name) }))
	})
}

func TestSchedulerStartsBeforeItsStore(t *testing.T) {
	server := testserver.Redis(t)
	server.Kill()
	replica := adapt(t, locktest.Open(t, "redis://"+server.Address+"?connect=lazy"))
	server.Start()
	startJob(t, replica, "job")
}
