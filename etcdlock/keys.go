package etcdlock

import (
	"strconv"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// keyPool lets one claim after another use the same key. etcd keeps a deleted
// key in its index until a compaction, and walks over it in every listing, so a
// new key for each claim would make a busy name slower and slower.
type keyPool struct {
	mu     sync.Mutex
	suffix string // the id of some claim
	inUse  map[string]bool
}

// take returns a key that no other claim has, and that no request on its way can touch.
func (p *keyPool) take(directory string, lease clientv3.LeaseID, id string) string {
	stem := directory + strconv.FormatInt(int64(lease), 16) + "-"
	p.mu.Lock()
	defer p.mu.Unlock()
	key := stem + p.suffix
	if p.suffix == "" || p.inUse[key] {
		p.suffix, key = id, stem+id
	}
	p.inUse[key] = true
	return key
}

func (p *keyPool) count() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.inUse)
}

// giveBack frees key. If a request for it may still land, it is never given out again.
func (p *keyPool) giveBack(key string, inDoubt bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.inUse, key)
	if inDoubt {
		p.suffix = ""
	}
}
