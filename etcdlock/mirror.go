package etcdlock

import (
	"context"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/distlock/distlock/driver"
)

const (
	// mirrorFrom is the number of shared holders from which a directory is watched instead of listed.
	mirrorFrom = 100
	// mirrorLife ends a mirror, so that an unused one costs nothing for long.
	mirrorLife = 10 * time.Second
	// mirrorTimeout is how long a claim waits for its own key to appear in the mirror.
	mirrorTimeout = 20 * time.Millisecond
)

// A mirror is a copy of a directory in which every key has one shared mode, kept up to date by a watch.
// It spares a claim the listing of thousands of holders. It can only say that a claim
// holds. If it has no room, lags or has ended, the claim lists the directory as usual.
type mirror struct {
	mode       driver.Mode
	reconnects int64 // the store's count from before the listing

	mu       sync.Mutex       // guards the fields below
	created  map[string]int64 // each key's create revision; nil once the mirror has ended
	revision int64            // of the latest event; 0 while the watch is catching up
	changed  chan struct{}    // closed and replaced at each change
}

// startMirror is called with the keys that a shared holder has found ahead of it, which all have its mode.
// The watch starts at that holder's own key, so it also reports every later key.
func (c *claim) startMirror(ahead []*mvccpb.KeyValue) {
	s, directory := c.store, c.directory
	if _, exists := s.mirrors.Load(directory); exists || len(ahead) < mirrorFrom {
		return
	}
	m := &mirror{mode: c.mode, reconnects: c.verifiedAt.Load(), created: map[string]int64{}, changed: make(chan struct{})}
	for _, kv := range ahead {
		m.created[string(kv.Key)] = kv.CreateRevision
	}
	if _, exists := s.mirrors.LoadOrStore(directory, m); exists {
		return
	}
	from := clientv3.WithRev(c.created)
	s.tasks.Go(func() {
		ctx, cancel := context.WithTimeout(clientv3.WithRequireLeader(s.life), mirrorLife)
		defer cancel()
		defer s.mirrors.Delete(directory)
		for response := range s.client.Watch(ctx, directory, clientv3.WithPrefix(), from) {
			if response.Err() != nil || !m.apply(response.Events) {
				return
			}
		}
	})
}

// apply reports false, and ends the mirror, if a key of another mode has appeared.
func (m *mirror) apply(events []*clientv3.Event) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	close(m.changed)
	m.changed = make(chan struct{})
	for _, event := range events {
		if m.revision = event.Kv.ModRevision; event.Type == mvccpb.DELETE {
			delete(m.created, string(event.Kv.Key))
		} else if m.created[string(event.Kv.Key)] = event.Kv.CreateRevision; modeOf(event.Kv) != m.mode {
			m.created = nil
			return false
		}
	}
	return true
}

// fits reports whether the directory has room for that many more keys. It also returns key's create revision.
func (m *mirror) fits(more int, key string) (fits bool, created, revision int64, changed <-chan struct{}) {
	m.mu.Lock()
	defer m.mu.Unlock()
	fits = m.created != nil && m.revision > 0 && (m.mode.Permits == 0 || len(m.created)+more <= m.mode.Permits)
	return fits, m.created[key], m.revision, m.changed
}

// holdsByMirror puts the key without a listing, if a mirror expects it to hold. It then waits until the mirror shows that it does.
func (c *claim) holdsByMirror(ctx context.Context) (bool, error) {
	s := c.store
	found, _ := s.mirrors.Load(c.directory)
	m, _ := found.(*mirror)
	if m == nil || m.mode != c.mode || m.reconnects != s.reconnects.Load() || c.created != 0 || c.mayExist {
		return false, nil
	} else if fits, _, _, _ := m.fits(1, c.key); !fits {
		return false, nil
	}
	read := []clientv3.Op{s.readPrefixState()}
	t, err := c.put(ctx, nil, read, read)
	if err != nil {
		return false, err
	}
	_, c.evidence = s.prefixState(t, t.read(0).Kvs)
	c.mayExist = true // until its revision is known
	for timeout := time.After(mirrorTimeout); ; {
		fits, created, revision, changed := m.fits(0, c.key)
		if revision >= t.revision && fits && created > c.floor && m.reconnects == s.reconnects.Load() {
			c.created, c.mayExist = created, false
			return true, nil
		} else if revision >= t.revision || !fits {
			return false, nil
		}
		select {
		case <-changed:
		case <-timeout:
			return false, nil
		}
	}
}
