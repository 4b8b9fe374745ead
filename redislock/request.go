package redislock

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/tasks"
)

// A batch has at most batchLimit operations. A script blocks the server while it
// runs, so each run takes at most runLimit of them.
const batchLimit, runLimit = 512, 64

// replyGrace is how long a lone request still waits for its reply after it was cancelled.
const replyGrace = 25 * time.Millisecond

// The steps that lua/steps.lua knows, and one for lua/renew.lua.
const (
	stepTry     = "try"
	stepWait    = "wait"
	stepRelease = "0" // or, in its place, the milliseconds for which to leave a tombstone
	stepBreak   = "break"
	stepRaise   = ">" // a number follows
	stepRenew   = "renew"
)

// An operation is one request for one claim.
type operation struct {
	claim   *claim
	step    string
	durable bool // it counts only once the replicas have it
	node    node

	sent     time.Time
	result   int64
	evidence driver.Evidence // of a try
	err      error
}

func (op *operation) isTry() bool { return op.step == stepTry || op.step == stepWait }

// run sends op, in a batch with other operations for the same node.
func (s *store) run(ctx context.Context, op *operation) error {
	primary, address, err := s.primary(ctx, op.claim.hold)
	if err != nil {
		return fmt.Errorf("%w: %w", tasks.ErrNotSent, classify(err))
	}
	op.node = primary
	batcher, known := s.nodes.Load(address)
	if !known {
		batcher, _ = s.nodes.LoadOrStore(address, &tasks.Batcher[*operation]{
			Send: s.sendBatch, Inline: s.inline != nil, Limit: batchLimit,
			OvertakeAfter: s.config.Timeout / 4, Tasks: &s.tasks,
		})
	}
	if err := batcher.(*tasks.Batcher[*operation]).Do(ctx, op); err != nil {
		s.reloadTopology(ctx, err)
		return classify(err)
	}
	return classify(op.err)
}

// sendBatch is the batcher's Send. Only an inline request has a context that can end.
func (s *store) sendBatch(ctx context.Context, ops []*operation) {
	if ctx.Done() != nil {
		// go-redis does not notice a cancellation while it waits for a reply. Dropping
		// the connection does end the wait, but a reply that is about to come costs less.
		detached, cancel := context.WithCancel(context.Background())
		defer cancel()
		defer context.AfterFunc(ctx, func() {
			select {
			case <-detached.Done():
			case <-time.After(replyGrace):
				cancel()
				s.inlineConns.Drop()
			}
		})()
		s.send(detached, s.inline, ops)
	} else {
		ctx, cancel := context.WithTimeout(ctx, s.config.Timeout)
		defer cancel()
		s.send(ctx, ops[0].node, ops)
	}
	for _, op := range ops {
		if op.isTry() {
			op.claim.recordOutcome(op.err)
		}
	}
}

// send carries out ops, and sends again those that the server rejected without running them.
func (s *store) send(ctx context.Context, to node, ops []*operation) {
	pending := ops
	_ = s.followPrimary(to, func() error { // each operation keeps its own error
		s.roundTrip(ctx, to, pending, false)
		if unknown := failedWith(pending, "NOSCRIPT"); len(unknown) > 0 {
			s.roundTrip(ctx, to, unknown, true)
		}
		if refused := failedWith(pending, "READONLY"); len(refused) > 0 {
			pending = refused
		}
		return pending[0].err
	})
	for _, op := range ops {
		if len(ops) > 1 && hasPrefix(op.err, "NOPERM") {
			s.roundTrip(ctx, to, []*operation{op}, true) // alone, since one forbidden key fails a whole run
		}
		s.reloadTopology(ctx, op.err)
	}
	if s.cluster != nil {
		s.followRedirections(ctx, failedWith(ops, "MOVED", "ASK"))
	}
}

// followRedirections sends ops again. The cluster client can follow
// a redirection, but cannot send further commands to the same node.
func (s *store) followRedirections(ctx context.Context, ops []*operation) {
	reload := sync.OnceValue(func() error { _, err := s.primaries(ctx); return err })
	for _, op := range ops {
		if !s.needsReplicas(op) && !s.needsMarker(op) {
			s.roundTrip(ctx, s.client, []*operation{op}, true)
		} else if hasPrefix(op.err, "MOVED") && reload() == nil {
			if primary, _, err := s.primary(ctx, op.claim.hold); err == nil {
				s.roundTrip(ctx, primary, []*operation{op}, true)
			}
		}
	}
}

// needsMarker reports whether a read of the marker must follow op, because a script cannot reach another slot.
func (s *store) needsMarker(op *operation) bool {
	return op.isTry() && s.layout.clustered && !s.config.NoGracePeriod
}

func failedWith(ops []*operation, replies ...string) (failed []*operation) {
	for _, op := range ops {
		if hasPrefix(op.err, replies...) {
			failed = append(failed, op)
		}
	}
	return failed
}

func (s *store) needsReplicas(op *operation) bool { return op.durable && s.replicas > 0 }

// newWait returns a WAIT command. WAIT covers only the writes of its own connection, so it must be in their pipeline.
func (s *store) newWait(ctx context.Context) *redis.IntCmd {
	return redis.NewIntCmd(ctx, "wait", s.replicas, min(s.config.TTL/4, 2*time.Second).Milliseconds())
}

func (s *store) enoughReplicas(acknowledged *redis.IntCmd) error {
	count, err := acknowledged.Result()
	if err == nil && count < int64(s.replicas) {
		return fmt.Errorf("%d of the %d replicas that were asked for have the write", count, s.replicas)
	}
	return err
}

// roundTrip sends ops once, followed by a read of the marker and WAIT if they are needed, and gives each its result.
func (s *store) roundTrip(ctx context.Context, to node, ops []*operation, withSource bool) {
	// In a Cluster a script's keys must share a slot. On a single server, fewer runs cost less.
	perRun := runLimit
	if s.layout.clustered {
		perRun = 1
	}
	commands := make([]redis.Cmder, 0, len(ops)/perRun+2)
	for part := range slices.Chunk(ops, perRun) {
		commands = append(commands, scriptRun{redis.NewSliceCmd(ctx, s.arguments(part, withSource)...)})
	}
	var marker *redis.SliceCmd
	var shard string
	if slices.ContainsFunc(ops, s.needsMarker) {
		var err error
		if shard, err = s.markers.shardOf(ctx, to); err != nil {
			for _, op := range ops {
				op.err = err
			}
			return
		}
		marker = s.markers.newSwap(ctx, shard, "", "", withSource)
		commands = append(commands, marker)
	}
	var acknowledged *redis.IntCmd
	if slices.ContainsFunc(ops, s.needsReplicas) {
		acknowledged = s.newWait(ctx)
		commands = append(commands, acknowledged)
	}

	sent := time.Now()
	if len(commands) == 1 {
		_ = to.Process(ctx, commands[0]) // each command keeps its own error
	} else {
		pipeline := to.Pipeline()
		_ = pipeline.BatchProcess(ctx, commands...)
		_, _ = pipeline.Exec(ctx)
	}

	for i, op := range ops {
		run := commands[i/perRun].(scriptRun)
		op.sent = sent
		op.result, op.err = run.result(i % perRun)
		if marker != nil {
			op.evidence, _ = s.markers.read(shard, marker) // without evidence, the core asks again
		} else if op.isTry() {
			op.evidence = s.markers.ofSteps(run.Val())
		}
		if op.result > 0 && s.needsReplicas(op) {
			op.err = s.enoughReplicas(acknowledged)
		}
	}
}

// arguments returns the command that runs a script for ops. Either all of them are renewals, or none is.
// It passes pointers, which become interfaces without an allocation.
func (s *store) arguments(ops []*operation, withSource bool) []any {
	first := ops[0].claim
	ttl := format.Milliseconds(s.config.TTL) // rounded up, so that the server's TTL is not shorter than the Locker's
	all := make([]any, 3, 7+7*len(ops))
	if ops[0].step == stepRenew {
		for _, op := range ops {
			all = append(all, op.claim.hold) // the cluster client routes by the first key, and follows no pointer
			if op.claim.mode.Shared {
				all = append(all, &op.claim.sharers)
			}
		}
		all[0], all[1] = renewScript.call(withSource)
		all[2] = len(all) - 3
		all = append(all, ttl, first.record())
		for _, op := range ops {
			all = append(all, &op.claim.value)
		}
		return all
	}
	all = append(all, first.counter(), first.record())
	for _, op := range ops {
		c := op.claim
		all = append(all, &c.hold, &c.sharers, &c.queue, &c.waiters, &c.tombstone)
	}
	all[0], all[1] = s.scripts.steps.call(withSource)
	all[2] = len(all) - 3
	all = append(all, &s.layout.channelPrefix, ttl)
	for _, op := range ops {
		// This is decided late, because the reply to a try may have come while the release waited for its batch.
		if op.step == stepRelease && op.claim.unanswered.Load() > 0 {
			all = append(all, &op.claim.value, s.tombstoneTTL().Milliseconds())
		} else {
			all = append(all, &op.claim.value, &op.step)
		}
	}
	return all
}

// A scriptRun is one call of a script.
type scriptRun struct{ *redis.SliceCmd }

// NoRetry stops go-redis from repeating the call after a lost reply. A repeat that
// succeeded would hide that the first request may still be in flight.
func (scriptRun) NoRetry() bool { return true }

func (run scriptRun) result(step int) (int64, error) {
	if run.Err() != nil {
		return 0, run.Err()
	}
	switch answer := run.Val()[step].(type) {
	case int64:
		return answer, nil
	case string:
		return 0, replyError(answer)
	}
	return 0, replyError("the script gave no result")
}
