// Package gocronlock makes a job of gocron v2 run once per tick, however many replicas
// schedule it, and skips a tick while an earlier run still holds the job's lock.
//
// A lock alone cannot do that: a short job is over before the next replica
// fires. So the store also keeps when each job started. docs/scheduling.md
// has the rule and its limits.
package gocronlock

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/go-co-op/gocron/v2"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/memo"
)

// These precede a job's name. They are stored formats, and have one length so that a name fits all or none.
const (
	namePrefix    = "distlock.gocron:" // the job's lock, and the key of its last start
	historyPrefix = "distlock.starts:" // the key of its recent starts
	activePrefix  = "distlock.active:" // the job's lock, if the store refuses the usual name
)

// decisionTimeout bounds one call of Lock, since gocron does not plan the next tick meanwhile.
const decisionTimeout = 10 * time.Second

// New returns a Locker for one scheduler, to give to gocron.WithDistributedLocker.
// Jobs are told apart by their names, which it never forgets. If the store keeps no results, the error
// is [errors.ErrUnsupported]. gocron cannot tell such a job that its lock is lost, so prefer [NewJob].
//
// A replica that leaves a tick to another, or finds the job still running,
// passes [distlock.ErrLocked] to gocron's AfterLockError listener. After any
// other error the job has not run there either, and locker's logger gets a warning.
func New(locker *distlock.Locker) (gocron.Locker, error) {
	r, err := newReplica(locker)
	if err != nil {
		return nil, err
	}
	return r, nil
}

func newReplica(locker *distlock.Locker) (*replica, error) {
	if locker.Guarantees().ResultBytes == 0 {
		return nil, fmt.Errorf("gocronlock: %w: this store cannot keep when a job ran; docs/guarantees.md shows which stores keep results", errors.ErrUnsupported)
	}
	return &replica{locker: locker, created: time.Now(), jobs: map[string]*jobState{}}, nil
}

type replica struct {
	locker  *distlock.Locker
	created time.Time

	mu   sync.Mutex // guards jobs
	jobs map[string]*jobState
}

// Lock implements [gocron.Locker].
func (r *replica) Lock(ctx context.Context, job string) (gocron.Lock, error) {
	state := r.stateOf(job)
	f, lastStart := state.fire(), memo.KeyOf(r.locker.Mutex, namePrefix+job)
	deciding, cancel := context.WithTimeout(ctx, decisionTimeout)
	defer cancel()
	var running *distlock.Lease
	// Replicas decide one at a time under the lock of the stored start, not under the job's lock.
	// Otherwise a replica that is only checking could turn away the one that should run the job.
	err := lastStart.Update(deciding, f.keep(), func(ctx context.Context, kept []byte) (_ []byte, err error) {
		started := f.seen // if the stored start has expired
		if kept != nil {
			if started, err = strconv.ParseInt(string(kept), 10, 64); err != nil {
				return nil, fmt.Errorf("gocronlock: %q: %w", lastStart.Name, format.ErrDamaged)
			}
		}
		starts, err := addToHistory(ctx, memo.KeyOf(r.locker.Mutex, historyPrefix+job), started, 2*f.keep())
		if err != nil {
			return nil, err
		}
		if state.isServed(f, started, starts) {
			return nil, fmt.Errorf("gocronlock: %q was started for this tick elsewhere: %w", job, distlock.ErrLocked)
		}
		if state.running.Load() != nil { // the store cannot say so if that run has lost its lock
			return nil, fmt.Errorf("gocronlock: %q is still running on this replica: %w", job, distlock.ErrLocked)
		}
		if running, err = r.tryLock(ctx, job); err != nil {
			return nil, err
		}
		state.start(f)
		return strconv.AppendInt(nil, f.at.UnixNano(), 10), nil
	})
	if err == nil {
		state.running.Store(running)
		return run{state, running}, nil
	}
	if running != nil {
		_ = running.Unlock(deciding) // a slow release continues in the background
	}
	if !errors.Is(err, distlock.ErrLocked) && ctx.Err() == nil {
		r.warnNotRun(job, err)
	}
	return nil, err
}

// warnNotRun logs an error that gocron drops unless the job has a listener.
func (r *replica) warnNotRun(job string, err error) {
	memo.KeyOf(r.locker.Mutex, job).Config.Logger.Warn("gocronlock: the job did not run on this replica", "job", job, "error", err)
}

// A run is the [gocron.Lock] of a running job.
type run struct {
	state *jobState
	lease *distlock.Lease
}

func (r run) Unlock(ctx context.Context) error {
	r.state.running.CompareAndSwap(r.lease, nil)
	return r.lease.Unlock(ctx)
}

func (r *replica) stateOf(job string) *jobState {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.jobs[job] == nil {
		r.jobs[job] = &jobState{created: r.created}
	}
	return r.jobs[job]
}

// tryLock takes the lock of a running job. A store that shares its names with another library may
// refuse ours. No release can hold that name then, so the lock of a result, which takes any name, stands in.
func (r *replica) tryLock(ctx context.Context, job string) (*distlock.Lease, error) {
	lease, err := r.locker.Mutex(namePrefix + job).TryLock(ctx)
	if !errors.Is(err, distlock.ErrInvalidName) {
		return lease, err
	}
	var ofResult distlock.Mutex
	memo.KeyOf(func(name string, options ...distlock.LockOption) distlock.Mutex {
		ofResult = r.locker.Mutex(name, options...)
		return ofResult
	}, activePrefix+job)
	return ofResult.TryLock(ctx)
}
