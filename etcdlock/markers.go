package etcdlock

import (
	"context"
	"strconv"
	"strings"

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
	key, read := s.offsetKey+markerSuffix, []clientv3.Op{s.readPrefixState()}
	t := &transaction{op: clientv3.OpTxn(nil, read, nil)}
	if next != old {
		unchanged := clientv3.Compare(clientv3.Value(key), "=", old)
		if old == "" {
			unchanged = clientv3.Compare(clientv3.CreateRevision(key), "=", 0)
		}
		t.op = clientv3.OpTxn([]clientv3.Cmp{unchanged}, []clientv3.Op{clientv3.OpPut(key, next), read[0]}, read)
	}
	sender(s).sendAlone(ctx, t)
	if t.err != nil {
		return driver.Evidence{}, s.classify(t.err)
	}
	_, found := s.prefixState(t, t.read(0).Kvs)
	return found, nil
}

// readPrefixState reads the offset, and the marker if there is a grace period.
func (s *store) readPrefixState() clientv3.Op {
	if s.config.NoGracePeriod {
		return clientv3.OpGet(s.offsetKey)
	}
	return clientv3.OpGet(s.offsetKey, clientv3.WithRange(s.offsetKey+markerSuffix+"\x00"))
}

// prefixState returns the offset's key, if t's readPrefixState found it, and the evidence.
func (s *store) prefixState(t *transaction, keys []*mvccpb.KeyValue) (offset []*mvccpb.KeyValue, found driver.Evidence) {
	found = driver.Evidence{Epoch: strconv.FormatUint(t.cluster, 16), Position: t.revision}
	for _, kv := range keys {
		switch string(kv.Key) {
		case s.offsetKey:
			offset = append(offset, kv)
			added, _ := s.readOffset(offset) // a grant reports a damaged offset
			found.Position += added
		case s.offsetKey + markerSuffix:
			found.Marker = string(kv.Value)
		}
	}
	return offset, found
}

// isPrefixState reports whether a key under a name is the offset or the marker of a longer prefix. They stay for good, and are no claims.
func isPrefixState(kv *mvccpb.KeyValue) bool {
	return kv.Lease == 0 && strings.HasSuffix(strings.TrimSuffix(string(kv.Key), markerSuffix), "/!offset")
}
