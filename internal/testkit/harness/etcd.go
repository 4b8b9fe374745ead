package harness

import (
	"context"
	"strings"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/distlock/distlock/conformance"
)

// Etcd returns a harness that opens url, and inspects the store through client.
func Etcd(url string, client *clientv3.Client) conformance.Harness {
	return conformance.Harness{
		URL: url,
		TTL: TTL,
		Claims: func(ctx context.Context, prefix, name string) (int, error) {
			found, err := client.Get(ctx, prefix+"/"+name+"/", clientv3.WithPrefix(), clientv3.WithCountOnly())
			if err != nil {
				return 0, err
			}
			return int(found.Count), nil
		},
		Stored: func(ctx context.Context, prefix string) (int, error) {
			found, err := client.Get(ctx, prefix+"/", clientv3.WithPrefix(), clientv3.WithKeysOnly())
			if err != nil {
				return 0, err
			}
			stored := 0
			for _, kv := range found.Kvs {
				// Each live Locker may have one tombstone, and the offset and the marker stay.
				if key := string(kv.Key); !strings.HasPrefix(key, prefix+"/!withdrawn-") && !strings.HasPrefix(key, prefix+"/!offset") {
					stored++
				}
			}
			return stored, nil
		},
		Forget: func(ctx context.Context, prefix string) error {
			_, err := client.Delete(ctx, prefix+"/", clientv3.WithPrefix())
			return err
		},
		Drop: func(ctx context.Context, prefix, name string) error {
			result, err := client.Delete(ctx, prefix+"/"+name+"/", clientv3.WithPrefix())
			if err == nil && result.Deleted == 0 {
				return errNotHeld
			}
			return err
		},
	}
}
