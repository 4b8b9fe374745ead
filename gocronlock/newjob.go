package gocronlock

import (
	"context"
	"errors"
	"slices"

	"github.com/go-co-op/gocron/v2"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/failure"
)

// NewJob adds a job to scheduler that runs once per tick, among all the replicas that
// schedule that name. fn's context ends when the job's lock is lost, when locker is closed
// and when the scheduler stops. The job's error is fn's, and also matches [distlock.ErrLost]
// or [distlock.ErrClosed] if the lease ended first.
//
// The job has its own [New], so the scheduler needs no locker, and must have no elector.
// gocron.WithLimitedRuns and gocron.WithIntervalFromCompletion are not supported: they count on each replica alone.
func NewJob(scheduler gocron.Scheduler, locker *distlock.Locker, name string, definition gocron.JobDefinition,
	fn func(context.Context) error, options ...gocron.JobOption) (gocron.Job, error) {
	r, err := newReplica(locker)
	if err != nil {
		return nil, err
	} else if fn == nil {
		return nil, gocron.ErrNewJobTaskNil
	}
	task := gocron.NewTask(func(scheduled context.Context) error {
		lease := r.stateOf(name).running.Load()
		if lease == nil {
			r.warnNotRun(name, errNoLock)
			return errNoLock
		}
		return runUnder(scheduled, lease, fn)
	})
	return scheduler.NewJob(definition, task, append(slices.Clip(options),
		gocron.WithName(name), gocron.WithDistributedJobLocker(r), gocron.WithDisabledDistributedJobLocker(false))...)
}

var errNoLock = errors.New("gocronlock: gocron did not take the job's lock: remove WithDistributedElector from the scheduler")

func runUnder(scheduled context.Context, lease *distlock.Lease, fn func(context.Context) error) (err error) {
	ctx, cancel := context.WithCancel(lease.Context())
	defer cancel()
	defer context.AfterFunc(scheduled, cancel)()
	if lease.Context().Err() == nil {
		err = fn(ctx)
	}
	return failure.Join(err, context.Cause(lease.Context()))
}
