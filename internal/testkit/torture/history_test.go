package torture

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/distlock/distlock/internal/testkit/locktest"
)

// A tenure is what is known of one lease. It was surely live from Granted to Live.
type tenure struct {
	report
	pid              int
	written, refused int
}

type tenureKey struct {
	pid            int
	name           string
	token, granted int64
}

// An incident is one injected fault.
type incident struct {
	what     string
	from, to time.Duration // to is 0 until the store has recovered
	// opensWindow marks an operator's Break, which is the only fault that may pass a lock on early.
	opensWindow bool
	// pid is the client that it hit, or 0 for a server.
	pid int
	// name is the one lock that it hit, or empty for all.
	name string
}

func (i *incident) hits(t *tenure) bool {
	return (i.pid == 0 || i.pid == t.pid) && (i.name == "" || i.name == t.Name)
}

// A history is the record of a run, and the resource that its clients write to.
type history struct {
	ttl time.Duration
	now func() time.Duration
	// timeout bounds each wait for progress after a fault has been healed.
	timeout time.Duration
	stalled bool

	mu        sync.Mutex
	tenures   map[tenureKey]*tenure
	all       []*tenure
	incidents []*incident
	failures  []string
	writer    map[string]*tenure    // of each name's newest accepted write
	latest    map[tenureKey]*tenure // by name, and by name and client
}

func newHistory(ttl, timeout time.Duration, now func() time.Duration) *history {
	return &history{ttl: ttl, now: now, timeout: timeout, tenures: map[tenureKey]*tenure{}, writer: map[string]*tenure{}, latest: map[tenureKey]*tenure{}}
}

// write is the resource: it refuses a token that is older than the newest it has seen.
// Clients do not wait for it, so on a busy machine it also refuses writes that were only read late.
func (h *history) write(pid int, r report) {
	if r.Failure != "" {
		h.fail("error: client %d: %s", pid, r.Failure)
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	key := tenureKey{pid, r.Name, r.Token, int64(r.Granted)}
	own := h.tenures[key]
	if own == nil {
		own = &tenure{pid: pid}
		h.tenures[key], h.all = own, append(h.all, own)
	}
	own.report = r
	h.latest[tenureKey{name: r.Name}], h.latest[tenureKey{pid: pid, name: r.Name}] = own, own
	if r.Shared {
		return
	}
	last := h.writer[r.Name]
	if last != nil && r.Token < last.Token {
		own.refused++
		return
	}
	if last != own && own.written > 0 {
		h.failures = append(h.failures, fmt.Sprintf("stale write: %v was accepted after %v", own, last))
	}
	own.written++
	h.writer[r.Name] = own
}

// fail records a violation, whose text starts with its kind and a colon.
func (h *history) fail(format string, arguments ...any) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.failures = append(h.failures, fmt.Sprintf(format, arguments...))
}

func (t *tenure) String() string {
	return fmt.Sprintf("%s token %d of client %d, live %.3f to %.3f", t.Name, t.Token, t.pid, t.Granted.Seconds(), t.Live.Seconds())
}

func (h *history) begin(i *incident) {
	h.mu.Lock()
	defer h.mu.Unlock()
	i.from, h.incidents = h.now(), append(h.incidents, i)
}

func (h *history) end(i *incident) {
	h.mu.Lock()
	defer h.mu.Unlock()
	i.to = h.now()
}

func (h *history) leases() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.tenures)
}

// A verdict counts what happened, and lists the violations.
type verdict struct {
	leases, refusedWrites int
	violations            []string
}

// judge checks that, in the order of their tokens, each lease was over before
// the next began. That is exclusion, rising tokens and "told first" in one.
func (h *history) judge() verdict {
	h.mu.Lock()
	defer h.mu.Unlock()
	v := verdict{leases: len(h.all), violations: slices.Clone(h.failures)}
	h.judgeSharing(&v)
	for _, t := range h.all {
		if t.Lost && !h.explainsLoss(t) {
			v.violations = append(v.violations, fmt.Sprintf("loss: %v was healthy", t))
		}
	}
	tenures := slices.DeleteFunc(slices.Clone(h.all), func(t *tenure) bool { return t.Shared })
	slices.SortStableFunc(tenures, func(a, b *tenure) int { return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Token, b.Token)) })
	var newer *tenure // of those with greater tokens, the first to be granted
	for i, t := range slices.Backward(tenures) {
		v.refusedWrites += t.refused
		if newer != nil && newer.Name != t.Name {
			newer = nil
		}
		switch {
		case t.Token <= 0 || newer != nil && t.Token == tenures[i+1].Token:
			v.violations = append(v.violations, fmt.Sprintf("token: %v is not the only one", t))
		case newer == nil || t.Live < newer.Granted:
		case t.Asked > newer.Granted:
			v.violations = append(v.violations, fmt.Sprintf("token: %v was asked for after %v", t, newer))
		case h.inWindow(t, newer):
		default:
			v.violations = append(v.violations, fmt.Sprintf("overlap: %v and %v", t, newer))
		}
		if newer == nil || t.Granted < newer.Granted {
			newer = t
		}
	}
	return v
}

// judgeSharing checks that no reader was live beside a writer, and no permit beside all the others.
func (h *history) judgeSharing(v *verdict) {
	slices.SortStableFunc(h.all, func(a, b *tenure) int { return cmp.Compare(a.Granted, b.Granted) }) // nearly in order already
	live := map[string][]*tenure{}
	for _, t := range h.all {
		live[t.Name] = slices.DeleteFunc(live[t.Name], func(other *tenure) bool { return other.Live < t.Granted })
		rivals, room := slices.DeleteFunc(slices.Clone(live[t.Name]), func(other *tenure) bool { return other.Shared == t.Shared }), 1
		if t.Name == permitsName {
			rivals, room = slices.Clone(live[t.Name]), permits
		}
		live[t.Name] = append(live[t.Name], t)
		if len(rivals) < room {
			continue
		}
		// A grant that was slow to arrive may itself be the one that the store dropped.
		if rivals = slices.DeleteFunc(rivals, func(other *tenure) bool { return h.inWindow(other, t) || h.inWindow(t, other) }); len(rivals) >= room {
			v.violations = append(v.violations, fmt.Sprintf("sharing: %v beside %v", t, rivals))
		}
	}
}

// inWindow reports whether a fault let the store drop stale's lock, and stale found out within a TTL.
func (h *history) inWindow(stale, newer *tenure) bool {
	return slices.ContainsFunc(h.incidents, func(i *incident) bool {
		recovered := cmp.Or(i.to, h.now())
		return i.opensWindow && i.hits(stale) &&
			i.from < newer.Granted && stale.Asked < recovered && stale.Live < max(newer.Granted, recovered)+h.ttl
	})
}

// explainsLoss reports whether a fault hit the holder within a TTL of its loss.
func (h *history) explainsLoss(t *tenure) bool {
	return slices.ContainsFunc(h.incidents, func(i *incident) bool {
		return i.hits(t) && i.from <= t.Live && t.Live <= cmp.Or(i.to, h.now())+h.ttl
	})
}

func (h *history) await(what string, holds func() bool) {
	poll := time.NewTicker(50 * time.Millisecond)
	defer poll.Stop()
	for deadline := h.now() + h.timeout; !h.stalled && !holds(); <-poll.C {
		if h.now() > deadline {
			h.stalled = true
			h.fail("stall: not within %v, at %.3f: %s", h.timeout, h.now().Seconds(), what)
		}
	}
}

// awaitProgress waits until every client and every name has had a new lease.
func (h *history) awaitProgress(pids []int, names []string) {
	since, leases := h.now(), h.leases()
	h.await("twenty more leases", func() bool { return h.leases() >= leases+20 })
	for _, pid := range pids {
		h.await(fmt.Sprintf("client %d gets the quick lock", pid), func() bool { at, _ := h.lastLive(quickName, pid); return at > since })
		h.await(fmt.Sprintf("client %d gets a partition", pid), func() bool {
			return !slices.Contains(names, partitionNames[0]) ||
				slices.ContainsFunc(partitionNames, func(name string) bool { at, _ := h.lastLive(name, pid); return at > since })
		})
	}
	for _, name := range names {
		h.await("someone holds "+name, func() bool { at, _ := h.lastLive(name, 0); return at > since })
	}
}

// lastLive says when a lease on name was last seen live, and whose it was. A pid other than 0 looks at that client alone.
func (h *history) lastLive(name string, pid int) (at time.Duration, holder int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if t := h.latest[tenureKey{pid: pid, name: name}]; t != nil {
		return t.Live, t.pid
	}
	return 0, 0
}

// keepTimeline writes the verdict and the history to a file, and returns its name.
func (h *history) keepTimeline(t *testing.T, v verdict) string {
	h.mu.Lock()
	defer h.mu.Unlock()
	var lines []string
	add := func(at time.Duration, text string) {
		lines = append(lines, fmt.Sprintf("%12.3f %s\n", at.Seconds(), text))
	}
	for _, t := range h.tenures {
		add(t.Granted, fmt.Sprintf("    %v, asked %.3f, %d writes, %d refused", t, t.Asked.Seconds(), t.written, t.refused))
	}
	for _, i := range h.incidents {
		if add(i.from, "FAULT "+i.what); i.to != 0 {
			add(i.to, "HEALED "+i.what)
		}
	}
	slices.Sort(lines)
	file := locktest.Succeeds(os.CreateTemp("", "distlock-timeline-*.txt"))(t)
	_, err := file.WriteString(strings.Join(v.violations, "\n") + "\n\n" + strings.Join(lines, ""))
	locktest.Must(t, errors.Join(err, file.Close()))
	return file.Name()
}

func TestJudgeExcusesOnlyWhatAWindowExplains(t *testing.T) {
	type lease struct {
		pid                  int
		token                int64
		asked, granted, live time.Duration
	}
	overlapping := []lease{{1, 1, 10, 11, 30}, {2, 2, 10, 20, 40}}
	for name, c := range map[string]struct {
		leases []lease
		fault  incident
		want   string
	}{
		"in turn":               {[]lease{{1, 1, 10, 11, 19}, {2, 2, 10, 20, 40}}, incident{}, ""},
		"in a window":           {overlapping, incident{from: 15, to: 25, opensWindow: true}, ""},
		"a fault with none":     {overlapping, incident{from: 15, to: 25}, "overlap"},
		"a window long closed":  {overlapping, incident{from: 1, to: 5, opensWindow: true}, "overlap"},
		"a window not yet open": {overlapping, incident{from: 21, to: 25, opensWindow: true}, "overlap"},
		"another's window":      {overlapping, incident{from: 15, to: 25, opensWindow: true, pid: 2}, "overlap"},
		"never told":            {[]lease{{1, 1, 10, 11, 90}, {2, 2, 10, 20, 40}}, incident{from: 15, to: 25, opensWindow: true}, "overlap"},
		"a falling token":       {[]lease{{1, 2, 10, 11, 19}, {2, 1, 20, 21, 22}}, incident{from: 15, to: 25, opensWindow: true}, "token"},
		"readers together":      {[]lease{{1, 0, 10, 11, 30}, {2, 0, 10, 20, 40}}, incident{}, ""},
		"a reader and a writer": {[]lease{{1, 0, 10, 11, 30}, {2, 1, 10, 20, 40}}, incident{}, "sharing"},
		"a writer and a reader": {[]lease{{1, 1, 10, 11, 30}, {2, 0, 10, 20, 40}}, incident{from: 1, to: 5, opensWindow: true}, "sharing"},
		"a reader in a window":  {[]lease{{1, 0, 10, 11, 30}, {2, 1, 10, 20, 40}}, incident{from: 15, to: 25, opensWindow: true}, ""},
		"one token twice":       {[]lease{{1, 1, 10, 11, 19}, {2, 1, 10, 20, 22}}, incident{}, "token"},
	} {
		h := newHistory(10, 0, now)
		h.incidents = []*incident{&c.fault}
		for _, l := range c.leases {
			h.write(l.pid, report{Name: "job", Token: l.token, Shared: l.token == 0, Asked: l.asked, Granted: l.granted, Live: l.live})
		}
		if got, _, _ := strings.Cut(strings.Join(h.judge().violations, ""), ":"); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}
