package redislock

import (
	"cmp"
	"context"
	"errors"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/tasks"
)

const (
	// defaultNodeTimeout is Redis's own cluster-node-timeout, for a user that may not read the setting.
	defaultNodeTimeout = 15 * time.Second
	// clusterTick is how late a Cluster node may act on a timeout.
	clusterTick = 200 * time.Millisecond
	// tagLimit is above the tag of every slot.
	tagLimit = 110000
	// commonTags reach nearly every primary. One with very few slots is found when it is used.
	commonTags = 1024
)

// markers implements [driver.Markers]. An epoch is RUN_ID:MASTER_REPLID2:MASTER_REPLID.
//
// In a Cluster each primary is a shard. Its name is the least tag that it serves, and its marker is in that tag's slot.
type markers struct {
	store *store
	// overlap is how long a former primary may go on after a promotion.
	overlap     time.Duration
	latest      atomic.Pointer[string] // the epoch of the latest Swap
	farthestTag atomic.Int64           // the greatest shard name that shardOf has returned
}

// clusterOverlap allows for a primary in a minority, which stops within 1.5 node
// timeouts. A forced failover can promote its replica as soon as it is cut off.
func clusterOverlap(ctx context.Context, some node) time.Duration {
	const setting = "cluster-node-timeout"
	milliseconds, _ := strconv.Atoi(some.ConfigGet(ctx, setting).Val()[setting])
	return cmp.Or(time.Duration(milliseconds)*time.Millisecond, defaultNodeTimeout)*3/2 + clusterTick
}

// shardOf returns the name of a primary's shard, by the client's view of the Cluster.
func (m *markers) shardOf(ctx context.Context, primary node) (string, error) {
	for number := range int64(tagLimit) {
		tag := strconv.FormatInt(number, 10)
		if owner, _, err := m.store.primary(ctx, m.store.layout.probe(tag)); err != nil {
			return "", err
		} else if owner == primary {
			if number > m.farthestTag.Load() {
				m.farthestTag.Store(number)
			}
			return tag, nil
		}
	}
	return "", replyError("MOVED the node serves no slot any more")
}

func (m *markers) Shards(ctx context.Context) ([]string, error) {
	if !m.store.layout.clustered {
		return []string{""}, nil
	}
	shards, err := tasks.Await(ctx, &m.store.tasks, func() (shards []string, _ error) {
		seen := map[node]bool{}
		for number := range max(commonTags, m.farthestTag.Load()+1) {
			tag := strconv.FormatInt(number, 10)
			if owner, _, err := m.store.primary(ctx, m.store.layout.probe(tag)); err != nil {
				return nil, err
			} else if !seen[owner] {
				seen[owner], shards = true, append(shards, tag)
			}
		}
		return shards, nil
	})
	return shards, classify(err)
}

func (m *markers) Swap(ctx context.Context, shard, old, next string) (driver.Evidence, error) {
	found, err := onPrimary(ctx, m.store, m.store.layout.probe(shard), func(primary node) (driver.Evidence, error) {
		swap := m.newSwap(ctx, shard, old, next, false)
		if hasPrefix(primary.Process(ctx, swap), "NOSCRIPT") {
			swap = m.newSwap(ctx, shard, old, next, true)
			_ = primary.Process(ctx, swap) // the command keeps its error
		}
		return m.read(shard, swap)
	})
	if err == nil {
		m.latest.Store(&found.Epoch)
	}
	return found, err
}

func (m *markers) newSwap(ctx context.Context, shard, old, next string, withSource bool) *redis.SliceCmd {
	command, text := m.store.scripts.marker.call(withSource)
	k := m.store.layout.counterKeys(cmp.Or(shard, "0"))
	return redis.NewSliceCmd(ctx, command, text, 2, k.counter(), k.record(), old, next)
}

// read returns the evidence in the reply of marker.lua.
func (m *markers) read(shard string, swap *redis.SliceCmd) (driver.Evidence, error) {
	var (
		found    = driver.Evidence{Shard: shard}
		now, age int64
	)
	reply, err := swap.Result()
	if err != nil {
		return found, err
	} else if len(reply) != 5 {
		return found, errors.New("the script gave no evidence")
	}
	found.Marker, _ = reply[0].(string)
	found.Epoch, _ = reply[1].(string)
	found.Position, _ = reply[2].(int64)
	now, _ = reply[3].(int64)
	age, _ = reply[4].(int64)
	found.Now, found.Age = time.UnixMilli(now), time.Duration(age)*time.Second
	if _, promotion := splitEpoch(found.Epoch); promotion != "" {
		found.Overlap = m.overlap
	}
	return found, nil
}

// ofSteps returns the evidence that follows the results of steps.lua. To be quick, that script
// reads only master_replid, which changes with each of the epoch's other parts.
func (m *markers) ofSteps(reply []any) (found driver.Evidence) {
	if latest := m.latest.Load(); latest != nil && len(reply) > 2 {
		if history, _ := reply[len(reply)-1].(string); history != "" && strings.HasSuffix(*latest, ":"+history) {
			found.Marker, _ = reply[len(reply)-2].(string)
			found.Epoch = *latest
		}
	}
	return found
}

// Continues allows for master_replid, which also changes when replicas come and go, and for master_replid2, which is then cleared.
func (*markers) Continues(earlier, later string) bool {
	run, promotion := splitEpoch(earlier)
	laterRun, laterPromotion := splitEpoch(later)
	return run == laterRun && (promotion == laterPromotion || laterPromotion == "")
}

func splitEpoch(epoch string) (run, promotion string) {
	run, rest, _ := strings.Cut(epoch, ":")
	promotion, _, _ = strings.Cut(rest, ":")
	return run, strings.TrimLeft(promotion, "0")
}
