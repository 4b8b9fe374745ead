package harness

import (
	"context"
	"errors"
	"slices"

	"github.com/go-zookeeper/zk"

	"github.com/distlock/distlock/conformance"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

// ZooKeeper opens url, whose path is chroot, and looks into the store through client.
func ZooKeeper(url, chroot string, client *zk.Conn) conformance.Harness {
	children := func(node string) ([]string, error) {
		if _, err := client.Sync("/"); err != nil {
			return nil, err
		}
		names, _, err := client.Children(chroot + node)
		if errors.Is(err, zk.ErrNoNode) {
			return nil, nil
		}
		return names, err
	}
	var remove func(node string) error
	remove = func(node string) error {
		names, err := children(node)
		slices.Sort(names) // The marker comes before the locks.
		for _, name := range names {
			err = errors.Join(err, remove(node+"/"+name))
		}
		if gone := client.Delete(chroot+node, -1); !errors.Is(gone, zk.ErrNoNode) && !errors.Is(gone, zk.ErrNotEmpty) { // A Locker may be writing.
			err = errors.Join(err, gone)
		}
		return err
	}
	return conformance.Harness{
		URL:  url,
		TTL:  TTL * 3 / 2, // A holder relies on two thirds of the session timeout.
		Tick: testserver.ZooKeeperTick,
		Claims: func(_ context.Context, prefix, name string) (int, error) {
			nodes, err := children("/" + prefix + "/" + name)
			return len(nodes), err
		},
		Stored: func(_ context.Context, prefix string) (int, error) {
			parents, err := children("/" + prefix)
			parents = slices.DeleteFunc(parents, func(node string) bool { return node == "!tokens" || node == "!marker" }) // They stay for good.
			stored := len(parents)
			if slices.Contains(parents, "!results") { // That node and its 256 buckets are never deleted.
				stored--
				buckets, bucketsErr := children("/" + prefix + "/!results")
				err = errors.Join(err, bucketsErr)
				for _, bucket := range buckets {
					results, resultsErr := children("/" + prefix + "/!results/" + bucket)
					stored, err = stored+len(results), errors.Join(err, resultsErr)
				}
			}
			return stored, err
		},
		Forget: func(_ context.Context, prefix string) error { return remove("/" + prefix) },
		Drop: func(_ context.Context, prefix, name string) error {
			nodes, err := children("/" + prefix + "/" + name)
			if err != nil || len(nodes) == 0 {
				return errors.Join(errNotHeld, err)
			}
			return client.Delete(chroot+"/"+prefix+"/"+name+"/"+nodes[0], -1)
		},
	}
}
