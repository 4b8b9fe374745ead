package redislock

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/listing"
	"github.com/distlock/distlock/internal/tasks"
)

const scanCount = 1000

var (
	claimPattern = regexp.MustCompile(`^[0-9a-f]{32}:dl1\w+:[0-9a-f-]{16}:(\{.*\})(?::(\d+))?$`)
	globEscaper  = strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`)
)

func (s *store) Inspect(ctx context.Context, name string) (claimants []driver.Claimant, err error) {
	k, err := s.layout.keys(driver.Request{Name: name})
	if err != nil {
		return nil, err
	}
	found, err := onPrimary(ctx, s, k.hold, func(primary node) ([]string, error) {
		keys := []string{k.hold, k.sharers, k.queue, k.waiters}
		return primary.Eval(ctx, inspectScript.source, keys, k.record()).StringSlice()
	})
	for pair := range slices.Chunk(found, 2) {
		claimant := readClaim(pair[0])
		since, _ := strconv.ParseInt(pair[1], 10, 64)
		claimant.Held = since >= 0
		if since > 0 {
			claimant.HeldSince = time.UnixMilli(since)
		}
		claimants = append(claimants, claimant)
	}
	return claimants, err
}

func readClaim(stored string) driver.Claimant {
	parts := claimPattern.FindStringSubmatch(stored)
	if parts == nil {
		return driver.Claimant{Foreign: true}
	}
	claimant := format.ReadMetadata([]byte(parts[1]))
	claimant.ID = stored
	claimant.Sequence, _ = strconv.ParseInt(parts[2], 10, 64) // 0 for a waiter or a sharer
	return claimant
}

func (s *store) List(ctx context.Context, prefix string) iter.Seq2[driver.Line, error] {
	return listing.Lines(ctx, s, func(page func([]string) bool) error {
		if s.layout.holdPrefix == "" {
			return listing.ErrNoPrefix
		}
		primaries, err := tasks.Await(ctx, &s.tasks, func() ([]node, error) { return s.primaries(ctx) })
		pattern := globEscaper.Replace(s.layout.hold(prefix)) + "*"
		for cursor := uint64(0); err == nil && len(primaries) > 0; {
			var found *redis.ScanCmd
			found, err = tasks.Await(ctx, &s.tasks, func() (*redis.ScanCmd, error) {
				return s.scan(ctx, primaries[0], cursor, pattern)
			})
			if err != nil {
				break
			}
			var keys []string
			keys, cursor = found.Val()
			if !page(s.layout.names(keys)) {
				break
			}
			if cursor == 0 {
				primaries = primaries[1:]
			}
		}
		return classify(err)
	})
}

// scan reads one page of keys, unless the node has become a replica.
func (s *store) scan(ctx context.Context, primary node, cursor uint64, pattern string) (found *redis.ScanCmd, err error) {
	read := func() error {
		pipeline := primary.Pipeline()
		write := pipeline.SetRange(ctx, s.layout.probe("0"), 0, "") // it changes nothing; see replica_check.lua
		found = pipeline.Scan(ctx, cursor, pattern, scanCount)
		_, _ = pipeline.Exec(ctx) // each command keeps its own error
		if redis.IsReadOnlyError(write.Err()) {
			return write.Err()
		}
		return found.Err()
	}
	if cursor == 0 {
		err = s.followPrimary(primary, read)
	} else {
		err = read() // a cursor means nothing to another server
	}
	return found, err
}

func (s *store) Break(ctx context.Context, name string, holder driver.Claimant) error {
	k, err := s.layout.keys(driver.Request{Name: name})
	if err != nil {
		return err
	}
	if holder.Foreign {
		return fmt.Errorf("%w: another library's key cannot be told from a later hold, or from data; if you are sure, DEL %q", errors.ErrUnsupported, k.hold)
	}
	op := &operation{claim: &claim{store: s, keys: k, value: holder.ID}, step: stepBreak}
	if err := s.run(ctx, op); err != nil || op.result > 0 {
		return err
	}
	return driver.ErrLost
}
