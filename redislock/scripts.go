package redislock

import (
	"context"
	_ "embed"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock/internal/result"
)

var (
	//go:embed holders.lua
	holdersSource string
	//go:embed inspect.lua
	inspectSource string
	//go:embed queue.lua
	queueSource string
	//go:embed try.lua
	trySource string
	//go:embed release.lua
	releaseSource string
	//go:embed steps.lua
	stepsSource string
	//go:embed renew.lua
	renewSource string

	stepsScript = newScript(holdersSource + queueSource + trySource + releaseSource + stepsSource)
	renewScript = newScript(holdersSource + renewSource)
)

type script struct{ source, hash string }

func newScript(source string) script { return script{source, redis.NewScript(source).Hash()} }

// A scriptRun carries out operations that are all renewals, or none. It stops
// go-redis from repeating it after a lost reply, which would hide that the first
// may still be on its way.
type scriptRun struct {
	*redis.SliceCmd
	ops []*operation
}

func (scriptRun) NoRetry() bool { return true }

func (s *store) newRun(ctx context.Context, ops []*operation, withSource bool) scriptRun {
	ttl := result.Milliseconds(s.config.TTL) // no shorter than ours
	chosen, arguments := stepsScript, make([]any, 3, 6+7*len(ops))
	if ops[0].kind == renewal {
		for _, op := range ops {
			if arguments = append(arguments, &op.claim.hold); op.claim.mode.Shared {
				arguments = append(arguments, &op.claim.sharers)
			}
		}
		chosen, arguments[2] = renewScript, len(arguments)-3
		arguments = append(arguments, ttl)
		for _, op := range ops {
			arguments = append(arguments, &op.claim.value)
		}
	} else {
		arguments[2] = 1 + 5*len(ops)
		arguments = append(arguments, &ops[0].claim.counter)
		for _, op := range ops {
			c := op.claim
			arguments = append(arguments, &c.hold, &c.sharers, &c.queue, &c.waiters, &c.withdrawn)
		}
		arguments = append(arguments, s.layout.channels, ttl)
		for _, op := range ops {
			arguments = append(arguments, &op.claim.value, op.step())
		}
	}
	if arguments[0], arguments[1] = "evalsha", chosen.hash; withSource {
		arguments[0], arguments[1] = "eval", chosen.source
	}
	if s.cluster != nil {
		arguments[3] = *arguments[3].(*string) // the cluster client routes by it, and knows no pointers
	}
	return scriptRun{redis.NewSliceCmd(ctx, arguments...), ops}
}

// step is the operation's argument to steps.lua.
func (op *operation) step() any {
	switch {
	case op.kind == try && op.wait:
		return "wait"
	case op.kind == try:
		return "try"
	case op.kind == eviction:
		return "evict"
	case op.claim.unanswered.Load() > 0:
		return op.claim.store.lateness().Milliseconds()
	}
	return "0"
}

// A stepError is the server's refusal of one step.
type stepError string

func (e stepError) Error() string { return string(e) }
func (stepError) RedisError()     {}

// settle gives each operation its result.
func (run scriptRun) settle(sent time.Time) {
	for i, op := range run.ops {
		if op.sent, op.result, op.err = sent, 0, run.Err(); op.err != nil {
			continue
		}
		switch answer := run.Val()[i].(type) {
		case int64:
			op.result = answer
		case string:
			op.err = stepError(answer)
		default:
			op.err = stepError("the script gave no result")
		}
	}
}
