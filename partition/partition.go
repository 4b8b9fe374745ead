// Package partition shares named pieces of work, such as the partitions of a queue, among the members of a group.
// Each member computes the same plan. Locks guard the names, so a wrong view can upset balance, but never exclusion.
package partition

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/tasks"
)

// A member keeps a name that must move for the notice. Watch reads every 500 ms, so by then the successor has queued.
const notice, pause = 750 * time.Millisecond, 500 * time.Millisecond

// Run joins the group, and calls work for each name of this member's share, in a goroutine of its own and under that
// name's lock. Shares differ by at most one, as far as the members' lists allow, and change as little as they can.
//
// work's context ends when the name moves, when its lock is lost, and when Run ends. The lock is kept until work has
// returned, and what work returns then does not end Run. If work returns nil earlier, it is called again after 500 ms.
//
// When ctx ends, the member leaves. If there are others, it works on for 750 ms while they queue for its names.
// Run waits through an outage, and returns once every call of work has. Its error matches the first error of work,
// that of ctx, [distlock.ErrClosed] or the store's refusal. The store needs Readers and Inspection in its Guarantees.
func Run(ctx context.Context, locker *distlock.Locker, group string, names []string,
	work func(ctx context.Context, name string) error) error {
	invalid := func(name string) bool { return name == "" || len(name) > 1024 }
	if group == "" || len(group) > 1000 || len(names) == 0 || slices.ContainsFunc(names, invalid) {
		return fmt.Errorf("partition: %w: give a group of 1 to 1,000 bytes, and one or more names of 1 to 1,024",
			distlock.ErrInvalidName)
	}
	lock, nameOf := "distlock.partition/"+group, map[string]string{}
	for _, name := range names {
		nameOf[digest(name)] = name
	}
	r := &roster{
		id:   fmt.Sprintf("%011x%.8s", time.Now().UnixMilli(), rand.Text()),
		list: strings.Join(slices.Sorted(maps.Keys(nameOf)), ","),
	}
	working, fail := context.WithCancelCause(context.WithoutCancel(ctx))
	defer fail(nil)
	labels := &taskSet{fail: fail, run: func(kept context.Context, label string) error {
		return show(kept, locker.RWMutex(lock, distlock.WithLabel(label)))
	}}
	share := &taskSet{fail: fail, run: func(kept context.Context, key string) error {
		return locker.Lead(kept, nameOf[key], func(term context.Context) error {
			for ; term.Err() == nil; tasks.Sleep(term, pause) {
				err := work(term, nameOf[key])
				if err != nil && (term.Err() == nil || ctx.Err() != nil && !errors.Is(err, term.Err())) {
					fail(fmt.Errorf("work on %q: %w", nameOf[key], err))
				}
			}
			return nil
		})
	}}

	joined, leave := context.WithCancel(ctx)
	context.AfterFunc(working, leave)
	labels.assign(working, []string{r.label()}, 0)
	for line, err := range locker.Watch(joined, lock) {
		if err == nil {
			wanted, keys, known := r.read(line.Holders)
			labels.assign(working, wanted, 0)
			if known {
				share.assign(working, keys, notice)
			}
		} else if !errors.Is(err, distlock.ErrUnavailable) && (r.plan == "" || errors.Is(err, distlock.ErrClosed)) {
			fail(err)
		}
	}
	labels.tasks[r.label()].stop() // the plan stays a little longer, for a member that has just joined
	delay := notice * time.Duration(min(r.others, 1))
	share.assign(working, nil, delay)
	labels.assign(working, nil, delay)
	share.running.Wait()
	labels.running.Wait()
	return fmt.Errorf("partition: group %q: %w", group, errors.Join(context.Cause(working), ctx.Err()))
}

// show keeps a reader on the group's lock until ctx ends. Like Lead, it gives up only if its first request is refused.
func show(ctx context.Context, mutex distlock.RWMutex) error {
	for first := true; ctx.Err() == nil; first = false {
		if lease, err := mutex.RLock(ctx); err == nil {
			select {
			case <-lease.Context().Done():
			case <-ctx.Done():
			}
			bounded, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
			_ = lease.Unlock(bounded) // a release that fails goes on in the background
			cancel()
		} else if first {
			return err
		} else {
			tasks.Sleep(ctx, pause)
		}
	}
	return nil
}

// A taskSet runs a function for each of a changing set of keys.
type taskSet struct {
	run     func(ctx context.Context, key string) error
	fail    func(error) // hears of a function that returns before it is stopped
	tasks   map[string]*task
	running sync.WaitGroup
}

type task struct {
	ctx     context.Context
	stop    context.CancelFunc
	leaving *time.Timer // nil unless the task has been given notice
}

// assign starts or keeps a task for each of keys, and stops the others after a delay.
func (s *taskSet) assign(ctx context.Context, keys []string, delay time.Duration) {
	kept := map[string]*task{}
	for _, key := range keys {
		t := s.tasks[key]
		if t == nil || t.leaving != nil && !t.leaving.Stop() {
			t = new(task)
			t.ctx, t.stop = context.WithCancel(ctx)
			s.running.Go(func() {
				if err := s.run(t.ctx, key); t.ctx.Err() == nil {
					s.fail(err)
				}
			})
		}
		t.leaving, kept[key] = nil, t
	}
	for key, t := range s.tasks {
		if kept[key] == nil && t.ctx.Err() == nil {
			kept[key] = t
			if t.leaving == nil {
				t.leaving = time.AfterFunc(delay, t.stop)
			}
		}
	}
	s.tasks = kept
}
