package etcdlock_test

import (
	"fmt"
	"regexp"
	"strconv"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/distlock/distlock/internal/testkit/harness"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

func TestStoredFormat(t *testing.T) {
	server := testserver.Etcd(t)
	lease := locktest.Lock(t, locktest.Open(t, "etcd://"+server.Address), "orders/42 é")
	stored := locktest.Succeeds(testserver.EtcdClient(t, server).Get(t.Context(), "", clientv3.WithPrefix()))(t).Kvs
	if len(stored) != 3 {
		t.Fatalf("%v", stored)
	}
	locktest.Matches(t, []string{fmt.Sprintf("%s %s", stored[0].Key, stored[0].Value), fmt.Sprintf("%s %s", stored[1].Key, stored[1].Value)},
		`distlock/!offset \d{19}`, `distlock/!offset\.marker \{"epoch":"[0-9a-f]+","count":1,.*\}`)
	offset := locktest.Succeeds(strconv.ParseInt(string(stored[0].Value), 10, 64))(t)
	stored = stored[2:]
	pattern := fmt.Sprintf(`^distlock/orders%%2F42%%20%%C3%%A9/%x-[0-9a-f]{32} %s$`, stored[0].Lease, harness.ExclusivePattern)
	if !regexp.MustCompile(pattern).MatchString(string(stored[0].Key)+" "+string(stored[0].Value)) || lease.Token() != (stored[0].CreateRevision+offset)*64 {
		t.Errorf("token %d from %v", lease.Token(), stored[0])
	}
}

func TestStoredFormatOfSharedClaimsAndResults(t *testing.T) {
	for prefix, layout := range map[string]struct{ root, reserved string }{"distlock": {"distlock/", "distlock/!"}, "": {"", "distlock-"}} {
		server := testserver.Etcd(t)
		client := testserver.EtcdClient(t, server)
		locktest.StoreOneOfEach(t, locktest.Open(t, "etcd://"+server.Address+"?lock_delay=0s&prefix="+prefix), func() {
			var stored []string
			for _, kv := range locktest.Succeeds(client.Get(t.Context(), "", clientv3.WithPrefix()))(t).Kvs {
				lease := locktest.Succeeds(client.TimeToLive(t.Context(), clientv3.LeaseID(kv.Lease)))(t)
				if lease.GrantedTTL == 3600 {
					kv.Value = fmt.Appendf(nil, "%x", kv.Value)
				}
				stored = append(stored, fmt.Sprintf("%s %ds %s", kv.Key, lease.GrantedTTL, kv.Value))
			}
			const claim = `/[0-9a-f]+-[0-9a-f]{32}`
			locktest.Matches(t, stored,
				layout.reserved+`once:running`+claim+` 30s `+harness.ExclusivePattern,
				layout.reserved+`result:done%2F1 3600s `+harness.SealedPattern,
				layout.root+`permit`+claim+`\.s3 30s `+harness.PermitPattern,
				layout.root+`reader`+claim+`\.s 30s `+harness.ReaderPattern)
		})
	}
}

func TestHeldSince(t *testing.T) {
	locktest.HeldSinceLeavesOutTheWait(t, "etcd://"+testserver.Etcd(t).Address)
}
