package torture

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"reflect"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/testkit/broken"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/simstore"
	"github.com/distlock/distlock/once"
)

const simulatedClients, faultsPerRun = 4, 40

// A simulation is one run on fake time.
type simulation struct {
	*testing.T
	*history
	simulatedStore
	flaw broken.Flaw
	seed uint64

	mu     sync.Mutex // guards the fields below
	active []*networkFault
	runs   int64            // counts the functions that once.Do has run
	kept   map[string]int64 // for each key, the latest run whose result was reported as kept
}

// A networkFault hits a client, a server, or the link between the two. 0 stands for all.
type networkFault struct {
	kind           string
	client, server int
	until          time.Time
}

// networkFaults says what each kind does to one request. left is how long the fault still lasts.
var networkFaults = map[string]func(random *rand.Rand, left time.Duration) simstore.Fault{
	"down":          func(*rand.Rand, time.Duration) simstore.Fault { return simstore.Outage },
	"drop requests": func(*rand.Rand, time.Duration) simstore.Fault { return simstore.Stall },
	"drop replies":  func(*rand.Rand, time.Duration) simstore.Fault { return simstore.Fault{Back: simstore.Never} },
	"cut replies":   func(*rand.Rand, time.Duration) simstore.Fault { return simstore.LostReply },
	"refuse":        func(*rand.Rand, time.Duration) simstore.Fault { return simstore.Refusal },
	"blackhole":     func(_ *rand.Rand, left time.Duration) simstore.Fault { return simstore.Fault{There: left} },
	"delay": func(random *rand.Rand, _ time.Duration) simstore.Fault {
		return simstore.Fault{There: upTo(random, simulatedTTL/4), Back: upTo(random, simulatedTTL/4)}
	},
	"reorder": func(random *rand.Rand, _ time.Duration) simstore.Fault {
		late := upTo(random, 2*simulatedTTL)
		return []simstore.Fault{
			{}, {}, {There: late}, {There: late}, {Back: late}, simstore.LostReply, {Stale: true}, {Meanwhile: driver.Listener.Wake},
		}[random.IntN(8)]
	},
}

// links returns a client's way to each server. A request's fate depends only on the seed, the link and the time.
func (s *simulation) links(client int) (links []*simstore.Link) {
	for server := 1; server <= len(s.servers); server++ {
		link, source := new(simstore.Link), new(rand.PCG)
		random := rand.New(source)
		link.InjectBy(func(string) (f simstore.Fault) {
			source.Seed(s.seed<<16+uint64(client<<4+server), uint64(s.now()))
			s.mu.Lock()
			defer s.mu.Unlock()
			for _, n := range s.active {
				if (n.client == 0 || n.client == client) && (n.server == 0 || n.server == server) && client > 0 {
					f = networkFaults[n.kind](random, time.Until(n.until))
				}
			}
			f.There, f.Back = f.There+upTo(random, time.Millisecond), f.Back+upTo(random, time.Millisecond)
			return f
		})
		links = append(links, link)
	}
	return links
}

// A simulatedClient is a Locker that runs the workload.
type simulatedClient struct {
	workload
	id   int
	kill chan struct{}
}

// serve runs a client until rest is closed. After each kill it starts again, as a new process would.
func (s *simulation) serve(c *simulatedClient, rest <-chan struct{}) {
	for life := uint64(0); ; life++ {
		links := s.links(c.id)
		locker, err := s.open(links, fmt.Sprint(c.id))
		if err != nil {
			time.Sleep(simulatedTTL / 10)
			continue
		}
		stop := c.start(locker, s.seed<<16+life<<4+uint64(c.id), s.takeFreeNames(locker), s.doOnce(locker, c))
		select {
		case <-c.kill:
			for _, link := range links {
				link.Inject(simstore.Outage)
			}
			stop()
			s.close(locker)
		case <-rest:
			stop()
			time.Sleep(time.Minute) // the longest pause before a release is tried again
			synctest.Wait()
			for _, field := range []string{"queues", "claims"} {
				if left := reflect.ValueOf(locker).Elem().FieldByName(field).Len(); left > 0 {
					s.fail("left: client %d remembers %d %s", c.id, left, field)
				}
			}
			s.close(locker)
			return
		}
	}
}

func (s *simulation) close(locker *distlock.Locker) {
	began := time.Now()
	if err := locker.Close(); err != nil || time.Since(began) > 5*time.Second {
		s.fail("error: Close returned %v after %v", err, time.Since(began))
	}
}

// storm runs the clients while faults come and go. The seed fixes each fault's kind, victim, start and length.
func (s *simulation) storm() {
	var (
		clients       []*simulatedClient
		ids           []int
		serving, busy sync.WaitGroup
	)
	rest := make(chan struct{})
	for id := 1; id <= simulatedClients; id++ {
		c := &simulatedClient{id: id, kill: make(chan struct{}, faultsPerRun)}
		c.workload = workload{ttl: simulatedTTL, step: simulatedTTL / 16, now: s.now, say: func(r report) { s.write(id, r) }, exact: true}
		clients, ids = append(clients, c), append(ids, id)
		serving.Go(func() { s.serve(c, rest) })
	}
	operator := locktest.Succeeds(s.open(s.links(0), "operator"))(s)
	names := namesIn(operator.Guarantees())
	random, kinds := rand.New(rand.NewPCG(s.seed, 0)), slices.Sorted(maps.Keys(networkFaults))
	for range faultsPerRun {
		time.Sleep(upTo(random, simulatedTTL*2/3))
		victim, span := clients[random.IntN(len(clients))], upTo(random, simulatedTTL/2)
		if random.IntN(4) == 0 {
			span += simulatedTTL // it outlasts every lease
		}
		n := &networkFault{kind: kinds[random.IntN(len(kinds))], client: victim.id, server: random.IntN(len(s.servers) + 1), until: time.Now().Add(span)}
		switch random.IntN(16) {
		case 0:
			s.record(&incident{what: fmt.Sprint("kill of client ", victim.id), pid: victim.id}, func() { victim.kill <- struct{}{} })
			continue
		case 1:
			busy.Go(func() { s.breakHold(operator, span) })
			continue
		case 4:
			if len(s.forgetful) > 0 {
				s.forget(s.forgetful[random.IntN(len(s.forgetful))], operator, random.IntN(2) == 0, span)
				continue
			}
		case 2, 3:
			n.client, n.server = 0, max(n.server, 1)
		}
		busy.Go(func() {
			s.record(&incident{what: fmt.Sprintf("%s, client %d, server %d", n.kind, n.client, n.server), pid: n.client}, func() {
				victim.impaired.Store(true)
				defer victim.impaired.Store(false)
				s.change(func() { s.active = append(s.active, n) })
				time.Sleep(span)
				s.change(func() { s.active = slices.DeleteFunc(s.active, func(other *networkFault) bool { return other == n }) })
			})
		})
	}
	busy.Wait()
	s.close(operator)
	s.awaitProgress(ids, names)
	close(rest)
	serving.Wait()
	if s.records != nil && s.records() > 0 {
		s.fail("left: the store has %d records", s.records())
	}
}

func (s *simulation) change(apply func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	apply()
}

func (s *simulation) record(i *incident, inject func()) {
	s.begin(i)
	inject()
	s.end(i)
}

// forget flushes a server, or fails over to a replica that is behind by lag. The
// operator holds a lock meanwhile, so that one Locker that knew the server can reach it.
func (s *simulation) forget(server *simstore.Queues, operator *distlock.Locker, flush bool, lag time.Duration) {
	ctx, cancel := context.WithTimeout(s.Context(), 4*simulatedTTL)
	defer cancel()
	witness, err := operator.Mutex("witness").Lock(ctx)
	if err != nil {
		return
	}
	what, lose := "flush", server.Flush
	if !flush {
		restore := server.Backup()
		time.Sleep(lag)
		what, lose = "failover", func() { restore(); server.NewEpoch() }
	}
	s.record(&incident{what: what}, func() {
		lose()
		time.Sleep(simulatedTTL)
		_ = witness.Unlock(ctx) // it may be lost
	})
}

// breakHold breaks the slow lock, and later breaks the same hold again, which must touch no other.
func (s *simulation) breakHold(operator *distlock.Locker, later time.Duration) {
	line, _ := operator.Inspect(s.Context(), slowName)
	for _, holder := range line.Holders {
		id, _ := strconv.Atoi(holder.Owner)
		if live, _ := s.lastLive(slowName, id); s.now()-live+time.Millisecond > time.Since(holder.Since) {
			return // its grant has not reached it, so the same claim may queue again
		}
		s.record(&incident{what: "break", name: slowName, opensWindow: true}, func() { _ = operator.Break(s.Context(), holder) })
		time.Sleep(later + 2*simulatedTTL)
		_ = operator.Break(s.Context(), holder)
	}
}

// takeFreeNames tries two names that nobody has used, and that differ only in case.
func (s *simulation) takeFreeNames(locker *distlock.Locker) attempt {
	return func(ctx context.Context, random *rand.Rand) error {
		defer time.Sleep(simulatedTTL)
		stem := fmt.Sprint(random.Uint64())
		lease, err := locker.MultiMutex([]string{stem + "a", stem + "A"}).TryLock(ctx)
		if errors.Is(err, distlock.ErrLocked) {
			s.fail("refusal: %v", err)
		} else if err == nil {
			err = lease.Unlock(ctx)
		}
		return err
	}
}

// doOnce asks for one of the keys that all clients are asking for. Once a result has been reported
// as kept, no later call may run the function, or get the result of an earlier run.
func (s *simulation) doOnce(locker *distlock.Locker, c *simulatedClient) attempt {
	return func(ctx context.Context, random *rand.Rand) error {
		var kept, own int64
		key := fmt.Sprint(s.now().Truncate(4*simulatedTTL), random.IntN(8))
		s.change(func() { kept = s.kept[key] })
		value, err := once.Do(ctx, locker, key, time.Hour, func(ctx context.Context) ([]byte, error) {
			s.change(func() { s.runs++; own = s.runs })
			for c.impaired.Load() && ctx.Err() == nil { // so its result may be saved after its successor's
				time.Sleep(c.step)
			}
			time.Sleep(upTo(random, simulatedTTL/2))
			return strconv.AppendInt(nil, own, 10), nil
		})
		if errors.Is(err, errors.ErrUnsupported) {
			return nil
		} else if err != nil {
			return err
		}
		if got, _ := strconv.ParseInt(string(value), 10, 64); got < kept || own > 0 && kept > 0 {
			s.fail("result: %s gave that of run %d after that of run %d was kept", key, got, kept)
		}
		s.change(func() { s.kept[key] = max(s.kept[key], own) })
		return nil
	}
}
