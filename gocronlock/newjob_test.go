package gocronlock_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-co-op/gocron/v2"
	"github.com/google/uuid"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/gocronlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/memlock"
)

// everyMinute starts a scheduler that has the job, and is shut down with the test.
func everyMinute(t *testing.T, scheduler gocron.Scheduler, locker *distlock.Locker, fn func(context.Context) error, options ...gocron.JobOption) {
	locktest.Succeeds(gocronlock.NewJob(scheduler, locker, "job", gocron.DurationJob(time.Minute), fn, options...))(t)
	scheduler.Start()
	t.Cleanup(func() { locktest.Must(t, scheduler.Shutdown()) })
}

func newScheduler(t *testing.T, options ...gocron.SchedulerOption) gocron.Scheduler {
	return locktest.Succeeds(gocron.NewScheduler(options...))(t)
}

func TestJobsContextEndsWithItsLockOrItsScheduler(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		url, started, failures := newStore(), make(chan context.Context, 9), make(chan error, 9)
		for range 3 {
			everyMinute(t, newScheduler(t), locktest.Open(t, url), func(ctx context.Context) error {
				started <- ctx
				<-ctx.Done()
				return nil
			}, gocron.WithEventListeners(gocron.AfterJobRunsWithError(func(_ uuid.UUID, _ string, err error) { failures <- err })))
		}
		first := <-started
		if time.Sleep(150 * time.Second); len(started) > 0 || first.Err() != nil {
			t.Fatalf("%d more runs have started, and the first has %v", len(started), first.Err())
		}
		memlock.Lose(locktest.Open(t, url), "distlock.gocron:job")
		if cause, err := context.Cause(first), <-failures; !errors.Is(cause, distlock.ErrLost) || !errors.Is(err, distlock.ErrLost) {
			t.Errorf("the cause is %v, and the job's error %v", cause, err)
		}
		if err := (<-started).Err(); err != nil { // this run returns only if its scheduler's Shutdown ends its context
			t.Errorf("the next run has %v", err)
		}
	})
}

func TestRunThatLostItsLockStillKeepsItsOwnReplicaOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		locker := locktest.Open(t, newStore())
		replica := adapt(t, locker)
		running := locktest.Succeeds(replica.Lock(t.Context(), "job"))(t)
		memlock.Lose(locker, "distlock.gocron:job")
		time.Sleep(time.Minute)
		if _, err := replica.Lock(t.Context(), "job"); !errors.Is(err, distlock.ErrLocked) {
			t.Fatalf("got %v", err)
		}
		if err := running.Unlock(t.Context()); !errors.Is(err, distlock.ErrLost) {
			t.Errorf("Unlock returned %v", err)
		}
		time.Sleep(time.Minute)
		locktest.Must(t, locktest.Succeeds(replica.Lock(t.Context(), "job"))(t).Unlock(t.Context()))
	})
}

type alwaysLeader struct{}

func (alwaysLeader) IsLeader(context.Context) error { return nil }

func TestJobNeverRunsWithoutItsLock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log locktest.Log
		everyMinute(t, newScheduler(t, gocron.WithDistributedElector(alwaysLeader{})), locktest.Open(t, newStore(), log.Option()),
			func(context.Context) error { t.Error("the job ran"); return nil })
		if time.Sleep(90 * time.Second); !log.Has("WithDistributedElector") {
			t.Error("nothing was logged")
		}
	})
}

// If gocron ever shares these options among replicas, this test fails, and the page can drop them.
func TestOptionsThatCountOnEachReplicaAreNamedAsUnsupported(t *testing.T) {
	page := string(locktest.Succeeds(os.ReadFile("../docs/scheduling.md"))(t))
	for name, option := range map[string]gocron.JobOption{"WithLimitedRuns": gocron.WithLimitedRuns(1), "WithIntervalFromCompletion": gocron.WithIntervalFromCompletion()} {
		synctest.Test(t, func(t *testing.T) {
			url, runs := newStore(), new(atomic.Int32)
			for range 2 {
				everyMinute(t, newScheduler(t), locktest.Open(t, url), func(context.Context) error { runs.Add(1); time.Sleep(45 * time.Second); return nil }, option)
			}
			// A lone replica would start its second run after 165 s, or never.
			if time.Sleep(150 * time.Second); runs.Load() != 2 || !strings.Contains(page, fmt.Sprintf("`%s`", name)) {
				t.Errorf("%s: %d runs, or the page does not name it", name, runs.Load())
			}
			time.Sleep(20 * time.Second)
		})
	}
}
