package torture

import (
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/distlock/distlock/internal/testkit/locktest"
)

const clients = 3

// A run is the clients of one topology, and whoever plagues them.
type run struct {
	*testing.T
	topology
	*history
	random   *rand.Rand
	names    []string
	clients  [clients]*process
	injected map[string]int

	clientDeck, serverDeck []int
}

// A process is the parent's handle on a client.
type process struct {
	command   *exec.Cmd
	orders    io.WriteCloser
	exited    chan error
	dismissed atomic.Bool // its end is expected
}

func (p *process) pid() int { return p.command.Process.Pid }

func (r *run) spawn() *process {
	settings := locktest.Succeeds(json.Marshal(clientSettings{URL: r.URL, TTL: r.TTL, Seed: r.random.Uint64(), Direct: r.direct}))(r)
	command := exec.Command(locktest.Succeeds(os.Executable())(r))
	command.Env, command.Stderr = append(os.Environ(), clientVariable+"="+string(settings), "GORACE=halt_on_error=1"), os.Stderr
	p := &process{command: command, orders: locktest.Succeeds(command.StdinPipe())(r), exited: make(chan error, 1)}
	reports := json.NewDecoder(locktest.Succeeds(command.StdoutPipe())(r))
	locktest.Must(r, command.Start())
	r.Cleanup(func() { _ = command.Process.Kill() })
	go func() {
		for next := (report{}); reports.Decode(&next) == nil; next = (report{}) {
			r.write(p.pid(), next)
		}
		err := command.Wait()
		if !p.dismissed.Load() {
			r.write(p.pid(), report{Failure: fmt.Sprint("it exited: ", command.ProcessState)})
		}
		p.exited <- err
	}()
	return p
}

func (r *run) tell(p *process, next order) {
	_ = json.NewEncoder(p.orders).Encode(next) // a client that is gone has been reported
}

// torture injects that many faults, or stops at the first violation.
func torture(t *testing.T, on topology, seed uint64, faults int, timeout time.Duration) (*run, verdict) {
	r := &run{T: t, topology: on, history: newHistory(on.TTL, timeout, now), random: rand.New(rand.NewPCG(seed, 0)), injected: map[string]int{}}
	probe := locktest.Open(t, on.URL)
	r.names = namesIn(probe.Guarantees())
	locktest.Must(t, probe.Close())
	for i := range r.clients {
		r.clients[i] = r.spawn()
	}
	r.awaitProgress(r.pids(), r.names)
	for done := 0; done < faults && r.clean(); {
		done += r.round()
	}
	if r.clean() {
		r.windUp()
	}
	return r, r.judge()
}

// round injects a fault into a client, a server or both, heals it, and waits for progress.
func (r *run) round() (injected int) {
	var chosen []fault
	kind := r.random.IntN(5)
	if kind < 3 || len(r.serverFaults) == 0 {
		chosen = append(chosen, r.clientFault())
	}
	if kind >= 2 && len(r.serverFaults) > 0 {
		chosen = append(chosen, r.serverFaults[r.deal(&r.serverDeck, len(r.serverFaults))](r))
	}
	// Half of the faults outlast every lease.
	span := time.Duration(r.random.Int64N(int64(r.TTL / 2)))
	if r.random.IntN(2) == 0 {
		span += r.TTL*5/4 + r.Tick
	}
	incidents, heals := make([]*incident, len(chosen)), make([]func(), len(chosen))
	for i, f := range chosen {
		incidents[i] = &incident{what: fmt.Sprintf("%s: %s", f.kind, f.target), pid: f.pid}
		r.begin(incidents[i])
		heals[i] = f.inject()
		r.injected[f.kind]++
	}
	time.Sleep(span)
	for _, heal := range slices.Backward(heals) {
		heal()
	}
	r.await("the servers recover", func() bool { return r.healthy(r.Context()) })
	r.awaitProgress(r.pids(), r.names)
	for _, i := range incidents {
		r.end(i)
	}
	return len(chosen)
}

// deal draws every kind of fault once before it draws any again, so that a short run meets them all.
func (r *run) deal(deck *[]int, kinds int) (kind int) {
	if len(*deck) == 0 {
		*deck = r.random.Perm(kinds)
	}
	kind, *deck = (*deck)[0], (*deck)[1:]
	return kind
}

// clientFault hits the holder of the slow lock or the leader at least half of the time.
func (r *run) clientFault() fault {
	index := r.random.IntN(clients)
	if _, holder := r.lastLive([]string{slowName, leaderName}[r.random.IntN(2)], 0); r.random.IntN(2) == 0 {
		index = max(slices.IndexFunc(r.clients[:], func(p *process) bool { return p.pid() == holder }), 0)
	}
	victim := r.clients[index]
	verbs := []string{"kill", "freeze", "blackhole", "cut", "drop replies", "lose a reply", "delay"}
	verb := verbs[r.deal(&r.clientDeck, len(verbs))]
	f := fault{kind: "client " + verb, target: fmt.Sprint(victim.pid()), pid: victim.pid()}
	f.inject = func() func() {
		switch verb {
		case "kill":
			victim.dismissed.Store(true)
			locktest.Must(r, victim.command.Process.Kill())
			r.clients[index] = r.spawn()
			return func() {}
		case "freeze":
			locktest.Must(r, victim.command.Process.Signal(syscall.SIGSTOP))
			return func() { locktest.Must(r, victim.command.Process.Signal(syscall.SIGCONT)) }
		}
		r.tell(victim, order{Verb: verb})
		return func() { r.tell(victim, order{Verb: "heal"}) }
	}
	return f
}

func (r *run) clean() bool { return len(r.judge().violations) == 0 }

func (r *run) pids() (pids []int) {
	for _, p := range r.clients {
		pids = append(pids, p.pid())
	}
	return pids
}

// windUp checks that nothing is left: first while the sessions live, and then after Close.
func (r *run) windUp() {
	for _, p := range r.clients {
		r.tell(p, order{Verb: "rest"})
	}
	for _, name := range r.names {
		r.await("no claim is left on "+name, func() bool { claims, err := r.Claims(r.Context(), "distlock", name); return err == nil && claims == 0 })
	}
	for _, p := range r.clients {
		p.dismissed.Store(true)
		locktest.Must(r, p.orders.Close())
		r.await("the client exits", func() bool { return len(p.exited) > 0 })
		if len(p.exited) > 0 {
			locktest.Must(r, <-p.exited)
		}
	}
	r.await("nothing is left in the store", func() bool { stored, err := r.leftovers(r.Context()); return err == nil && stored == 0 })
}
