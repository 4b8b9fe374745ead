package zklock

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/go-zookeeper/zk"
)

// The content of a watched node. The zero value stands for a node that does not exist.
type content struct {
	data    string
	zxid    int64 // of the latest write
	version int32
}

// A watched caches a node of the prefix under a watch. A watch needs no node, and its
// event arrives before the reply to any request that the server ran after the change.
type watched struct {
	store *store
	node  string

	mu      sync.Mutex // guards the fields below, and is held during a read
	latest  content
	readAt  time.Time // when the read was sent
	changed <-chan zk.Event
	online  <-chan struct{} // identifies the connection, because a watch that is set again on the next one fires late
}

// get returns content that is at least as new as every reply so far.
func (w *watched) get() (content, error) {
	asked := time.Now()
	w.mu.Lock()
	defer w.mu.Unlock()
	_, online := w.store.state()
	select {
	case <-w.changed:
		w.online = nil
	default:
	}
	if w.online == online || w.readAt.After(asked) {
		return w.latest, nil
	}
	readAt := time.Now()
	latest, changed, err := w.read()
	if err != nil {
		return content{}, fmt.Errorf("read %q: %w", w.node, err)
	}
	w.latest, w.readAt, w.changed, w.online = latest, readAt, changed, online
	return latest, nil
}

func (w *watched) read() (content, <-chan zk.Event, error) {
	data, stat, changed, err := w.store.client.GetW(w.node)
	if errors.Is(err, zk.ErrNoNode) {
		exists, _, created, err := w.store.client.ExistsW(w.node)
		if exists && err == nil {
			return w.read()
		}
		return content{}, created, err
	} else if err != nil {
		return content{}, nil, err
	}
	return content{string(data), stat.Mzxid, stat.Version}, changed, nil
}

// replace writes data if the node is still as it was. Otherwise the error is a conflict, or zk.ErrNodeExists.
func (w *watched) replace(old content, data string) (err error) {
	if s := w.store; old.zxid == 0 {
		// Every user of the prefix must be able to read it, or could take no lock.
		_, err = s.client.Create(w.node, []byte(data), zk.FlagPersistent, slices.Concat(s.acl, zk.WorldACL(zk.PermRead)))
	} else {
		_, err = s.client.Set(w.node, []byte(data), old.version)
	}
	if err != nil {
		return fmt.Errorf("write %q: %w", w.node, err)
	}
	return nil
}
