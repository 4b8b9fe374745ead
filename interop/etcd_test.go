package interop

import (
	"context"
	"os"
	"path/filepath"
	"testing"

	"go.etcd.io/etcd/client/v3/concurrency"

	_ "github.com/distlock/distlock/etcdlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

func TestEtcd(t *testing.T) {
	t.Parallel()
	server := testserver.Etcd(t)
	client, locker := testserver.EtcdClient(t, server), locktest.Open(t, "etcd://"+server.Address+"?prefix=")
	for name, old := range map[string]oldClient{
		"concurrency": func(ctx context.Context) (func() error, error) {
			session, err := concurrency.NewSession(client)
			if err != nil {
				return nil, err
			}
			mutex := concurrency.NewMutex(session, "/locks/orders")
			return func() error { defer session.Orphan(); return mutex.Unlock(ctx) }, mutex.Lock(ctx)
		},
		// etcdctl gives its command no input, so that command waits for a file.
		"etcdctl": func(ctx context.Context) (func() error, error) {
			done := filepath.Join(t.TempDir(), "done")
			unlock, err := program("", "etcdctl", "--endpoints", server.Address, "lock", "/locks/orders", "--",
				"sh", "-c", `echo held; until [ -e "$0" ]; do sleep 0.05; done`, done)(ctx)
			return func() error {
				if err := os.WriteFile(done, nil, 0o600); err != nil {
					return err
				}
				return unlock()
			}, err
		},
	} {
		t.Run(name, func(t *testing.T) { excludeEachOther(t, old, locker, "/locks/orders") })
	}
}
