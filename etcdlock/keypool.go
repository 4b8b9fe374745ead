package etcdlock

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"strconv"
	"sync"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/turn"
)

// The key of a shared claim ends in its mode. Other libraries treat that key as an exclusive claim.
var sharedPattern = regexp.MustCompile(`/[0-9a-f]+-[0-9a-f]{32}\.(s\d*)$`)

func modeOf(kv *mvccpb.KeyValue) driver.Mode {
	if parts := sharedPattern.FindSubmatch(kv.Key); parts != nil {
		return turn.ParseTag(string(parts[1]))
	}
	return driver.Mode{}
}

// A keyPool lets one claim after another use the same key. etcd keeps a deleted
// key in its index until a compaction, and steps over it in every range read, so a
// new key for each claim would make a busy name slower and slower.
type keyPool struct {
	mu     sync.Mutex // guards the fields below
	suffix string     // 32 random hex digits, or empty if the next key needs new ones
	inUse  map[string]bool
}

// take returns a key that no other claim has, and that no request in flight can touch.
func (p *keyPool) take(directory string, lease clientv3.LeaseID, mode driver.Mode) string {
	stem, tag := directory+strconv.FormatInt(int64(lease), 16)+"-", ""
	if mode.Shared {
		tag = "." + turn.Tag(mode)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	key := stem + p.suffix + tag
	if p.suffix == "" || p.inUse[key] {
		p.suffix = fmt.Sprintf("%016x%016x", rand.Uint64(), rand.Uint64())
		key = stem + p.suffix + tag
	}
	p.inUse[key] = true
	return key
}

// discardUnused returns the keys that no claim has, and makes sure that take never returns them again.
func (p *keyPool) discardUnused(keys [][]byte) (unused []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, key := range keys {
		if !p.inUse[string(key)] {
			p.suffix, unused = "", append(unused, string(key))
		}
	}
	return unused
}

func (p *keyPool) count() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.inUse)
}

// giveBack frees key. If inDoubt is set, a request for the key may still arrive, so take never returns it again.
func (p *keyPool) giveBack(key string, inDoubt bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.inUse, key)
	if inDoubt {
		p.suffix = ""
	}
}
