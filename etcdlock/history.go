package etcdlock

import (
	"errors"
	"log/slog"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

var errTwoClusters = errors.New("two different etcd clusters answer in turn, and each could grant the same lock: " +
	"make sure that every endpoint, and every server behind one name, is a member of one cluster")

// history follows the headers of etcd's replies, to notice that the store was restored or replaced.
type history struct {
	logger *slog.Logger
	// window is how soon a return to the previous cluster shows that both are in use.
	window time.Duration

	mu          sync.Mutex // guards the fields below
	revision    int64      // the newest revision that a reply has shown
	cluster     uint64     // the cluster id in the latest reply
	previous    uint64     // the cluster id before that one
	changedAt   time.Time
	alternating bool // the latest change was a return to the previous cluster, within the window
}

func (h *history) newestRevision() int64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.revision
}

// observe records the header of a reply that went through a quorum.
// known is the newest revision from before the request was sent.
func (h *history) observe(header *pb.ResponseHeader, known int64) {
	id, revision := header.GetClusterId(), header.GetRevision()
	h.mu.Lock()
	wentBack, replaced := revision < known && h.revision == known, id != h.cluster && h.cluster != 0 && !h.alternating
	if wentBack || revision > h.revision {
		h.revision = revision
	}
	if id != h.cluster {
		h.alternating = id == h.previous && time.Since(h.changedAt) < h.window
		h.cluster, h.previous, h.changedAt = id, h.cluster, time.Now()
	}
	h.mu.Unlock()
	if replaced {
		h.logger.Warn("distlock: another etcd cluster answers now; " +
			"Lockers that still use the previous one are not excluded")
	}
}

// checkOneCluster fails while two clusters answer in turn.
func (h *history) checkOneCluster() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.alternating = h.alternating && time.Since(h.changedAt) < h.window
	if h.alternating {
		return errTwoClusters
	}
	return nil
}
