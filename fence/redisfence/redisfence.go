// Package redisfence checks fencing tokens for data in Redis, on one server or in
// a Cluster, as package fence does for SQL. See docs/fencing.md.
package redisfence

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock/fence/internal/guard"
	"github.com/distlock/distlock/internal/format"
)

// refused starts the script's error for a stale token. The newest one follows.
const refused = "FENCED "

var (
	//go:embed guarded.lua
	guardedLua string
	guarded    = redis.NewScript(guardedLua)
)

// Do records token for key and runs "command key arguments…", in one atomic
// step. If a greater token is recorded it runs nothing, and the error is
// fence.ErrStale. An equal one passes.
//
// Each key has a fence of its own, so command must name no other key. Read
// through Do too; otherwise an old holder can write between your read and your write.
//
// The reply is the command's own, redis.Nil included. It passes through Lua,
// which rounds an integer beyond 2^53. The command is sent only once, so after
// a network error it may or may not have run.
func Do(ctx context.Context, client redis.UniversalClient, key string, token int64, command string, arguments ...any) *redis.Cmd {
	reply := redis.NewCmd(ctx)
	err := guard.Check(key, token, func() (int64, error) {
		if client == nil {
			return 0, errors.New("the Redis client is nil")
		}
		fenceKey := fenceOf(key)
		reply = runGuarded(ctx, client, append([]any{key, fenceKey, token, command}, arguments...))
		if !redis.HasErrorPrefix(reply.Err(), refused) {
			return token, nil
		}
		_, stored, _ := strings.Cut(reply.Err().Error(), refused)
		newest, err := strconv.ParseInt(stored, 10, 64)
		if err != nil || newest <= token {
			return 0, fmt.Errorf("the key %q does not hold a token: delete it", fenceKey)
		}
		return newest, nil
	})
	if err != nil {
		reply.SetErr(err)
	}
	return reply
}

// A sentOnce is a command that go-redis does not repeat after a lost reply, when it may have run already.
type sentOnce struct{ *redis.Cmd }

func (sentOnce) NoRetry() bool { return true }

// runGuarded takes the script's two keys and then its arguments.
func runGuarded(ctx context.Context, client redis.UniversalClient, arguments []any) *redis.Cmd {
	send := func(command, script string) *redis.Cmd {
		reply := redis.NewCmd(ctx, append([]any{command, script, 2}, arguments...)...)
		reply.SetFirstKeyPos(3)
		_ = client.Process(ctx, sentOnce{reply}) // the reply has the error
		return reply
	}
	if reply := send("evalsha", guarded.Hash()); !redis.HasErrorPrefix(reply.Err(), "NOSCRIPT") {
		return reply
	}
	return send("eval", guardedLua)
}

// fenceOf returns the key that records key's newest token. It is a stored format.
// It has a slot tag on a single server too, so that the data can later move into a Cluster.
func fenceOf(key string) string { return "distlock:%{" + format.SlotTag(key) + "}:fence:" + key }
