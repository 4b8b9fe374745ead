package bench

import (
	"cmp"
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/distlock/distlock/internal/testkit/testserver"
)

var (
	rounds = flag.Int("rounds", 3, "rounds of each contender on each workload")
	span   = flag.Duration("span", 500*time.Millisecond, "the length of a round")
	update = flag.Bool("update", false, "rewrite the figures in docs/benchmarks.md and the README")
	alone  = flag.Bool("alone", false, "leave the peers out, for a profile")
)

// A series is one contender's rounds.
type series struct {
	name    string
	samples []sample
}

func median[T cmp.Ordered](s series, of func(sample) T) T {
	values := make([]T, len(s.samples))
	for i, each := range s.samples {
		values[i] = of(each)
	}
	slices.Sort(values)
	return values[len(values)/2]
}

func (s series) perSecond() float64 { return median(s, func(x sample) float64 { return x.perSecond }) }

// A result compares distlock with the fastest peer, round by round.
type result struct {
	store                      string
	workload                   workload
	ours, fastest, floor, bare series
	ratio, lowest, highest     float64
}

func (s store) compare(b *testing.B, server *testserver.Server, w workload) result {
	contenders := append([]contender{s.ours()}, s.peers...)
	if *alone {
		contenders[1], contenders = s.ours(), contenders[:2]
	}
	peers := len(contenders) - 1
	if s.bare.connect != nil && !*alone {
		contenders = append(contenders, s.bare)
	}
	if w == workloads[0] && !*alone {
		contenders = append(contenders, s.floor)
	}
	all := make([]series, len(contenders))
	for round := range *rounds {
		for turn := range contenders {
			i := (round + turn) % len(contenders)
			all[i] = series{contenders[i].name, append(all[i].samples, s.round(b, server, contenders[i], w, *span))}
		}
	}
	r := result{store: s.name, workload: w, ours: all[0]}
	r.fastest = slices.MaxFunc(all[1:1+peers], func(a, b series) int { return cmp.Compare(a.perSecond(), b.perSecond()) })
	for _, other := range all[1+peers:] {
		if other.name == floorName {
			r.floor = other
		} else {
			r.bare = other
		}
	}
	ratios := make([]float64, *rounds)
	for i := range ratios {
		ratios[i] = r.ours.samples[i].perSecond / r.fastest.samples[i].perSecond
	}
	slices.Sort(ratios)
	r.ratio, r.lowest, r.highest = ratios[len(ratios)/2], ratios[0], ratios[len(ratios)-1]

	fmt.Printf("%s, %s: %s\n", s.name, w.title, r.ratioText())
	for _, each := range all {
		fmt.Printf("    %-17s %9.0f/s  wait p50, p99 %-17s  %s requests a cycle  shares within %s\n",
			each.name, each.perSecond(), each.waitText(), each.requestsText(), each.sharesText())
	}
	return r
}

func subName(s store) string { return strings.ToLower(strings.ReplaceAll(s.name, " ", "-")) }

func BenchmarkSpeed(b *testing.B) {
	var results []result
	for _, s := range stores {
		b.Run(subName(s), func(b *testing.B) {
			server := s.start(b)
			s.round(b, server, s.ours(), workloads[1], 2**span) // warms a server that compiles as it goes
			for _, w := range workloads {
				b.Run(w.id, func(b *testing.B) {
					results = append(results, s.compare(b, server, w))
					b.ReportMetric(0, "ns/op")
					b.ReportMetric(results[len(results)-1].ratio, "x")
				})
			}
		})
	}
	if *update && len(results) == len(stores)*len(workloads) && !b.Failed() {
		writeSpeed(b, results)
	}
}

// The benchmarks do not run in CI, so this keeps them working.
func TestEveryContenderExcludesAndIsCounted(t *testing.T) {
	for _, s := range stores {
		t.Run(subName(s), func(t *testing.T) {
			server := s.start(t)
			for _, c := range append([]contender{s.ours(), s.bare}, s.peers...) {
				if c.connect == nil {
					continue
				}
				if got := s.round(t, server, c, workload{clients: 2, goroutines: 2, hold: time.Millisecond}, 400*time.Millisecond); got.requestsPerCycle <= 0 {
					t.Errorf("%s: %+v", c.name, got)
				}
			}
		})
	}
}
