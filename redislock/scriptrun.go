package redislock

import (
	"context"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
)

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
