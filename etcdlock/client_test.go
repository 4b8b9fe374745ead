package etcdlock_test

import (
	"context"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/namespace"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/internal/timing"
)

func TestClientsOfOtherKindsShareLocksAndResults(t *testing.T) {
	t.Parallel()
	server := testserver.Etcd(t)
	for kind, adapt := range map[string]func(*clientv3.Client) (client *clientv3.Client, prefix string){
		// The client of an embedded etcd is made in this way, and has no gRPC connection.
		"embedded": func(plain *clientv3.Client) (*clientv3.Client, string) {
			client := clientv3.NewCtxClient(context.Background())
			client.KV, client.Lease, client.Watcher = plain.KV, plain.Lease, plain.Watcher
			return client, "embedded"
		},
		"namespace": func(client *clientv3.Client) (*clientv3.Client, string) {
			client.KV, client.Lease, client.Watcher = namespace.NewKV(client.KV, "app/"), namespace.NewLease(client.Lease, "app/"), namespace.NewWatcher(client.Watcher, "app/")
			return client, "app/namespace"
		},
	} {
		timing.Run(t, kind, func(t *testing.T) {
			ctx := t.Context()
			client, prefix := adapt(testserver.EtcdClient(t, server))
			own := openOn(t, client, distlock.WithPrefix(kind), distlock.WithTTL(2*time.Second))
			other := locktest.Open(t, "etcd://"+server.Address, distlock.WithPrefix(prefix))
			locktest.Contend(t, []*distlock.Locker{own, other}, "job", 10)
			lease := locktest.Lock(t, own, "job")
			locktest.Lasts(t, lease, 2500*time.Millisecond)
			locktest.Refused(t, other, "job")

			results := own.Driver().Info().Results
			before := locktest.Succeeds(results.Load(ctx, "done"))(t).Value
			locktest.Must(t, other.Driver().Info().Results.Save(ctx, driver.Result{Key: "done", Value: []byte("value"), Token: 1, Keep: time.Hour}))
			if after := locktest.Succeeds(results.Load(ctx, "done"))(t).Value; before != nil || string(after) != "value" {
				t.Errorf("the result was %q before it was saved, and %q after", before, after)
			}
		})
	}
}
