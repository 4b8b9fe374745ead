package etcdlock

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/distlock/distlock/driver"
)

// markerSuffix follows the offset's key, so that one read of a range finds both keys.
const markerSuffix = ".marker"

// markers implements [driver.Markers]. The epoch is the cluster's id. A restore may keep that, but sets the position back.
type markers struct{ *store }

func (markers) Shards(context.Context) ([]string, error) { return []string{""}, nil }

func (markers) Continues(_, _ string) bool { return false }

func (s markers) Swap(ctx context.Context, _, old, next string) (driver.Evidence, error) {
	if next == old {
		state, err := s.readState(ctx)
		return state.Evidence, err
	}
	key := s.offsetKey + markerSuffix
	unchanged := clientv3.Compare(clientv3.Value(key), "=", old)
	if old == "" {
		unchanged = clientv3.Compare(clientv3.CreateRevision(key), "=", 0)
	}
	t := &transaction{conditions: []clientv3.Cmp{unchanged}, steps: []clientv3.Op{clientv3.OpPut(key, next)}, readsState: true}
	s.sendAlone(ctx, t)
	return t.state.Evidence, s.classify(t.err)
}

// A prefixState is what the keys of the prefix itself showed at one revision. Position is that revision plus the offset.
type prefixState struct {
	driver.Evidence
	revision int64
	raised   bool  // there is an offset
	damage   error // of the offset
}

func (s *store) readState(ctx context.Context) (prefixState, error) {
	reply, err := s.roundTrip(ctx, nil, []clientv3.Op{s.readPrefixState()}, nil)
	if err != nil {
		return prefixState{}, s.classify(err)
	}
	return s.stateIn(reply), nil
}

// readPrefixState reads the offset, and the marker if there is a grace period.
func (s *store) readPrefixState() clientv3.Op {
	if s.config.NoGracePeriod {
		return clientv3.OpGet(s.offsetKey)
	}
	return clientv3.OpGet(s.offsetKey, clientv3.WithRange(s.offsetKey+markerSuffix+"\x00"))
}

// stateIn decodes a reply whose last operation was readPrefixState.
func (s *store) stateIn(reply *pb.TxnResponse) prefixState {
	state := prefixState{revision: reply.Header.Revision}
	state.Epoch, state.Position = strconv.FormatUint(reply.Header.ClusterId, 16), state.revision
	for _, kv := range reply.Responses[len(reply.Responses)-1].GetResponseRange().Kvs {
		switch string(kv.Key) {
		case s.offsetKey:
			state.raised = true
			if offset, err := strconv.ParseUint(string(kv.Value), 10, 57); err == nil && len(kv.Value) == offsetDigits {
				state.Position += int64(offset)
			} else {
				state.damage = fmt.Errorf("the key %q does not hold an offset of tokens: "+
					"delete it, and then raise the tokens above the highest that was issued", s.offsetKey)
			}
		case s.offsetKey + markerSuffix:
			state.Marker = string(kv.Value)
		}
	}
	return state
}

// isPrefixState reports whether a key under a name is the offset or the marker of a longer prefix. They stay for good, and are no claims.
func isPrefixState(kv *mvccpb.KeyValue) bool {
	return kv.Lease == 0 && strings.HasSuffix(strings.TrimSuffix(string(kv.Key), markerSuffix), "/!offset")
}
