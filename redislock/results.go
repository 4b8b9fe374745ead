package redislock

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/tasks"
)

// A stored result starts with its token, padded with zeros so that tokens compare as text. A Lua number would round them.
const tokenDigits = 19

// onPrimary runs call on the primary that serves key, even if the client reads from replicas.
func onPrimary[T any](ctx context.Context, s *store, key string, call func(node) (T, error)) (T, error) {
	answer, err := tasks.Await(ctx, &s.tasks, func() (answer T, err error) {
		primary, _, err := s.primary(ctx, key)
		if err != nil {
			return answer, err
		}
		err = s.followPrimary(primary, func() (err error) {
			answer, err = call(primary)
			return err
		})
		return answer, err
	})
	s.reloadTopology(ctx, err)
	return answer, classify(err)
}

func (s *store) Load(ctx context.Context, key string) (driver.Result, error) {
	mustLast := key != format.StoreIDKey // a move can do without that, and is the way off a server that evicts
	key = s.layout.result(key)
	stored, err := onPrimary(ctx, s, key, func(primary node) ([]byte, error) {
		// A plain GET could be answered by a replica, or by the client's own cache.
		stored, err := primary.Eval(ctx, loadScript.source, []string{key}, mustLast).Text()
		if errors.Is(err, redis.Nil) {
			return nil, nil
		}
		return []byte(stored), err
	})
	switch {
	case hasPrefix(err, "WRONGTYPE"), err == nil && stored != nil && len(stored) <= tokenDigits:
		return driver.Result{}, format.ErrDamaged
	case err != nil || stored == nil:
		return driver.Result{}, err
	}
	token, _ := strconv.ParseInt(string(stored[:tokenDigits]), 10, 64) // a damaged token loses to any other
	return driver.Result{Value: stored[tokenDigits:], Token: token}, nil
}

func (s *store) Save(ctx context.Context, kept driver.Result) error {
	key, stored := s.layout.result(kept.Key), fmt.Appendf(nil, "%0*d%s", tokenDigits, kept.Token, kept.Value)
	_, err := onPrimary(ctx, s, key, func(primary node) (struct{}, error) {
		pipeline := primary.Pipeline()
		pipeline.Eval(ctx, saveScript.source, []string{key}, stored, format.Milliseconds(kept.Keep))
		acknowledged := s.newWait(ctx)
		if s.replicas > 0 {
			_ = pipeline.Process(ctx, acknowledged) // it only queues
		}
		if _, err := pipeline.Exec(ctx); err != nil {
			return struct{}{}, err
		}
		return struct{}{}, s.enoughReplicas(acknowledged)
	})
	return err
}

func (s *store) Delete(ctx context.Context, key string, token int64) error {
	return s.Save(ctx, driver.Result{Key: key, Token: token}) // the script removes a result that has no value
}

// Sweep has nothing to do: results are keys that expire.
func (*store) Sweep(context.Context) (time.Duration, error) { return 0, nil }
