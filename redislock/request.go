package redislock

import (
	"context"
	"fmt"
	"slices"
	"strconv"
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

type kind uint8

const (
	try kind = iota
	release
	renewal
	forcedRelease
	raise
)

// An operation is one request for one claim.
type operation struct {
	claim *claim
	kind  kind
	wait  bool
	above int64 // of a raise
	node  node
	index int // of a renewal among the claims that Renew was given

	sent     time.Time
	result   int64
	evidence driver.Evidence // of a try
	err      error
}

// step is the operation's argument to steps.lua.
func (op *operation) step() any {
	switch {
	case op.kind == try && op.wait:
		return "wait"
	case op.kind == try:
		return "try"
	case op.kind == forcedRelease:
		return "break"
	case op.kind == raise:
		return ">" + strconv.FormatInt(op.above, 10)
	case op.claim.unanswered.Load() > 0:
		return op.claim.store.tombstoneTTL().Milliseconds()
	}
	return "0"
}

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
			Send: s.sendBatch, Inline: s.inline != nil, Limit: batchLimit, OvertakeAfter: s.config.Timeout / 4, Tasks: &s.tasks,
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
		if op.kind == try {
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
			s.roundTrip(ctx, to, []*operation{op}, true) // one forbidden key fails the whole run, so each operation is sent alone
		}
		s.reloadTopology(ctx, op.err)
	}
	if s.cluster != nil {
		s.followRedirections(ctx, failedWith(ops, "MOVED", "ASK"))
	}
}

// followRedirections sends ops again. The cluster client can follow a redirection, but cannot send further commands to the same node.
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
	return op.kind == try && s.layout.clustered && !s.config.NoGracePeriod
}

func failedWith(ops []*operation, replies ...string) (failed []*operation) {
	for _, op := range ops {
		if hasPrefix(op.err, replies...) {
			failed = append(failed, op)
		}
	}
	return failed
}

func (s *store) needsReplicas(op *operation) bool {
	return s.replicas > 0 && (op.kind == try || op.kind == renewal || op.above > 0)
}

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
		commands = append(commands, s.newRun(ctx, part, withSource))
	}
	runs := commands
	var marker *redis.SliceCmd
	var shard string
	var shardErr error
	if slices.ContainsFunc(ops, s.needsMarker) {
		if shard, shardErr = s.markers.shardOf(ctx, to); shardErr == nil {
			marker = s.markers.newSwap(ctx, shard, "", "", withSource)
			commands = append(commands, marker)
		}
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
	for _, run := range runs {
		run.(scriptRun).storeResults(sent, &s.markers)
	}
	for _, op := range ops {
		if op.err == nil && s.needsMarker(op) {
			if op.err = shardErr; marker != nil {
				op.evidence, _ = s.markers.read(shard, marker) // without evidence, the core asks again
			}
		}
		if op.err == nil && op.result > 0 && s.needsReplicas(op) {
			op.err = s.enoughReplicas(acknowledged)
		}
	}
}

// A scriptRun is one call of a script. Either all of its operations are renewals, or none is.
type scriptRun struct {
	*redis.SliceCmd
	ops []*operation
}

// NoRetry stops go-redis from repeating the call after a lost reply. A repeat that
// succeeded would hide that the first request may still be in flight.
func (scriptRun) NoRetry() bool { return true }

func (s *store) newRun(ctx context.Context, ops []*operation, withSource bool) scriptRun {
	ttl := format.Milliseconds(s.config.TTL) // rounded up, so that the server's TTL is not shorter than the Locker's
	chosen := s.scripts.steps
	arguments := make([]any, 3, 7+7*len(ops))
	if ops[0].kind == renewal {
		for _, op := range ops {
			if arguments = append(arguments, &op.claim.hold); op.claim.mode.Shared {
				arguments = append(arguments, &op.claim.sharers)
			}
		}
		chosen, arguments[2] = renewScript, len(arguments)-3
		arguments = append(arguments, ttl, ops[0].claim.record())
		for _, op := range ops {
			arguments = append(arguments, &op.claim.value)
		}
	} else {
		arguments = append(arguments, ops[0].claim.counter(), ops[0].claim.record())
		for _, op := range ops {
			c := op.claim
			arguments = append(arguments, &c.hold, &c.sharers, &c.queue, &c.waiters, &c.tombstone)
		}
		arguments[2] = len(arguments) - 3
		arguments = append(arguments, s.layout.channelPrefix, ttl)
		for _, op := range ops {
			arguments = append(arguments, &op.claim.value, op.step())
		}
	}
	arguments[0], arguments[1] = chosen.call(withSource)
	if ops[0].kind == renewal {
		arguments[3] = ops[0].claim.hold // the cluster client routes by the first key, and does not follow pointers
	}
	return scriptRun{redis.NewSliceCmd(ctx, arguments...), ops}
}

// storeResults gives each operation its result.
func (run scriptRun) storeResults(sent time.Time, m *markers) {
	var evidence driver.Evidence
	if run.Err() == nil {
		evidence = m.ofSteps(run.Val()[len(run.ops):])
	}
	for i, op := range run.ops {
		if op.sent, op.result, op.err = sent, 0, run.Err(); op.err != nil {
			continue
		}
		switch answer := run.Val()[i].(type) {
		case int64:
			op.result, op.evidence = answer, evidence
		case string:
			op.err = replyError(answer)
		default:
			op.err = replyError("the script gave no result")
		}
	}
}
