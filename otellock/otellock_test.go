package otellock_test

import (
	"context"
	"fmt"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/memlock"
	"github.com/distlock/distlock/once"
	"github.com/distlock/distlock/otellock"
	_ "github.com/distlock/distlock/redislock"
)

// telemetry is the SDK, exporting to memory.
type telemetry struct {
	t       *testing.T
	began   time.Time
	spans   *tracetest.InMemoryExporter
	reader  *sdkmetric.ManualReader
	tracers *sdktrace.TracerProvider
	meters  *sdkmetric.MeterProvider
}

func newTelemetry(t *testing.T) telemetry {
	spans, reader := tracetest.NewInMemoryExporter(), sdkmetric.NewManualReader()
	return telemetry{t, time.Now(), spans, reader, sdktrace.NewTracerProvider(sdktrace.WithSyncer(spans)), sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))}
}

func (m telemetry) option(options ...otellock.Option) distlock.Option {
	return otellock.Instrument(append(options, otellock.WithTracerProvider(m.tracers), otellock.WithMeterProvider(m.meters))...)
}

// simulated runs test on simulated time, so that durations are exact.
func simulated(t *testing.T, test func(*testing.T, telemetry, *distlock.Locker), options ...otellock.Option) {
	synctest.Test(t, func(t *testing.T) {
		m := newTelemetry(t)
		test(t, m, locktest.Open(t, "mem://", m.option(options...)))
	})
}

func describe(name string, set attribute.Set) string {
	for _, label := range set.ToSlice() {
		if label.Key != "distlock.token" {
			name += fmt.Sprintf(" %s=%s", label.Key, label.Value.AsString())
		}
	}
	return strings.ReplaceAll(name, " distlock.", " ")
}

// metrics maps each series to its value, or to a histogram's count and sum.
func (m telemetry) metrics() map[string]string {
	var collected metricdata.ResourceMetrics
	locktest.Must(m.t, m.reader.Collect(m.t.Context(), &collected))
	series := map[string]string{}
	for _, scope := range collected.ScopeMetrics {
		for _, metric := range scope.Metrics {
			switch data := metric.Data.(type) {
			case metricdata.Sum[int64]:
				for _, point := range data.DataPoints {
					series[describe(metric.Name, point.Attributes)] = fmt.Sprint(point.Value)
				}
			case metricdata.Gauge[int64]:
				series[metric.Name] = fmt.Sprint(data.DataPoints[0].Value)
			case metricdata.Histogram[float64]:
				for _, point := range data.DataPoints {
					series[describe(metric.Name, point.Attributes)] = fmt.Sprintf("%d in %v%s", point.Count, point.Sum, metric.Unit)
				}
			}
		}
	}
	return series
}

func (m telemetry) hasMetrics(want map[string]string) {
	m.t.Helper()
	want["distlock.store.reachable"] = "1"
	if got := m.metrics(); !maps.Equal(got, want) {
		m.t.Errorf("metrics:\n got %q\nwant %q", got, want)
	}
}

func (m telemetry) hasSpans(want ...string) {
	m.t.Helper()
	var got []string
	for _, span := range m.spans.GetSpans() {
		got = append(got, fmt.Sprintf("%s %v-%v %v", describe(span.Name, attribute.NewSet(span.Attributes...)),
			span.StartTime.Sub(m.began), span.EndTime.Sub(m.began), span.Status.Code))
	}
	slices.Sort(got)
	if slices.Sort(want); !slices.Equal(got, want) {
		m.t.Errorf("spans:\n got %q\nwant %q", got, want)
	}
}

func work(duration time.Duration) func(context.Context) error {
	return func(context.Context) error { time.Sleep(duration); return nil }
}

func TestWaitsHoldsAndWaiters(t *testing.T) {
	simulated(t, func(t *testing.T, m telemetry, locker *distlock.Locker) {
		var running sync.WaitGroup
		for range 3 {
			running.Go(func() { _ = locker.Do(t.Context(), "job", work(2*time.Second)) })
		}
		synctest.Wait()
		m.hasMetrics(map[string]string{
			"distlock.waiters mode=exclusive":                        "2",
			"distlock.held mode=exclusive":                           "1",
			"distlock.wait.duration mode=exclusive outcome=acquired": "1 in 0s",
		})
		running.Wait()
		m.hasMetrics(map[string]string{
			"distlock.waiters mode=exclusive":                        "0",
			"distlock.held mode=exclusive":                           "0",
			"distlock.wait.duration mode=exclusive outcome=acquired": "3 in 6s",
			"distlock.hold.duration mode=exclusive outcome=released": "3 in 6s",
		})
		const wait, hold = "distlock.wait mode=exclusive name=job outcome=acquired ", "distlock.hold mode=exclusive name=job outcome=released "
		m.hasSpans(wait+"0s-0s Unset", wait+"0s-2s Unset", wait+"0s-4s Unset", hold+"0s-2s Unset", hold+"2s-4s Unset", hold+"4s-6s Unset")
	})
}

func TestEachWayOfEndingHasItsOutcome(t *testing.T) {
	simulated(t, func(t *testing.T, m telemetry, locker *distlock.Locker) {
		locktest.Succeeds(locker.Mutex("job").Lock(t.Context()))(t) // nobody unlocks it, so Close does after a tenth of the TTL
		locktest.Refused(t, locker, "job")
		_, _ = locker.Mutex("job").Lock(locktest.Within(t, time.Second))
		canceled, cancel := context.WithCancel(t.Context())
		cancel()
		_, _ = locker.Mutex("job").Lock(canceled)
		waiter := locktest.Start(t.Context(), locker, "job")
		time.Sleep(time.Second)
		locktest.Must(t, locker.Close())
		<-waiter
		const wait = "distlock.wait mode=exclusive name=job outcome="
		m.hasSpans(wait+"acquired 0s-0s Unset", wait+"locked 0s-0s Unset", wait+"timeout 0s-1s Error", wait+"canceled 1s-1s Error",
			wait+"closed 1s-2s Error", "distlock.hold mode=exclusive name=job outcome=closed 0s-5s Error")
		if waiters := m.metrics()["distlock.waiters mode=exclusive"]; waiters != "0" {
			t.Errorf("%s waiters are left", waiters)
		}
	})
}

func TestLossIsCountedOnceAndBeforeTheUnlock(t *testing.T) {
	simulated(t, func(t *testing.T, m telemetry, locker *distlock.Locker) {
		lease := locktest.Lock(t, locker, "job")
		time.Sleep(time.Second)
		memlock.Lose(locker, "job")
		time.Sleep(time.Second)
		want := map[string]string{
			"distlock.waiters mode=exclusive": "0", "distlock.losses mode=exclusive": "1", "distlock.held mode=exclusive": "0",
			"distlock.wait.duration mode=exclusive outcome=acquired": "1 in 0s",
		}
		m.hasMetrics(want)
		_, _ = lease.Unlock(t.Context()), lease.Unlock(t.Context())
		want["distlock.hold.duration mode=exclusive outcome=lost"] = "1 in 2s"
		m.hasMetrics(want)
		m.hasSpans("distlock.wait mode=exclusive name=job outcome=acquired 0s-0s Unset",
			"distlock.lost mode=exclusive name=job 1s-1s Error", "distlock.hold mode=exclusive name=job outcome=lost 0s-2s Error")
	})
}

func TestSpansAreChildrenOfTheCallersAndHaveTheToken(t *testing.T) {
	simulated(t, func(t *testing.T, m telemetry, locker *distlock.Locker) {
		ctx, request := m.tracers.Tracer("test").Start(t.Context(), "request")
		lease := locktest.Succeeds(locker.Mutex("job").Lock(ctx))(t)
		locktest.Must(t, lease.Unlock(t.Context()))
		spans := m.spans.GetSpans()
		for _, span := range spans {
			if !span.Parent.Equal(request.SpanContext()) || !slices.Contains(span.Attributes, attribute.String("distlock.token", fmt.Sprint(lease.Token()))) {
				t.Errorf("%s has the parent %v and %v", span.Name, span.Parent, span.Attributes)
			}
		}
		if len(spans) != 2 {
			t.Errorf("%d spans", len(spans))
		}
	})
}

func TestNamesAreLabelsOnlyAsTheUserMapsThem(t *testing.T) {
	use := func(t *testing.T, m telemetry, locker *distlock.Locker) (holds []string) {
		for _, name := range []string{"order:1", "order:2", "plain", "\xff:1"} {
			locktest.Cycle(t, locker, name)
		}
		locktest.Must(t, locktest.Succeeds(locker.RWMutex("order:3").RLock(t.Context()))(t).Unlock(t.Context()))
		locktest.Succeeds(once.Do(t.Context(), locker, "order:4", time.Hour, func(context.Context) ([]byte, error) { return nil, nil }))(t)
		for series, value := range m.metrics() {
			if labels, found := strings.CutPrefix(series, "distlock.hold.duration "); found {
				holds = append(holds, strings.TrimSuffix(labels, "outcome=released")+value[:1])
			}
		}
		return slices.Sorted(slices.Values(holds))
	}
	byPrefix := otellock.WithGroup(func(name string) string { return name[:strings.Index(name, ":")+1] })
	for want, options := range map[string][]otellock.Option{
		`mode=exclusive 4, mode=once 1, mode=shared 1`: nil,
		`group="\xff:" mode=exclusive 1, group=order: mode=exclusive 2, group=order: mode=once 1, group=order: mode=shared 1, mode=exclusive 1`: {byPrefix},
	} {
		simulated(t, func(t *testing.T, m telemetry, locker *distlock.Locker) {
			if got := strings.Join(use(t, m, locker), ", "); got != want {
				t.Errorf("\n got %s\nwant %s", got, want)
			}
		}, options...)
	}
}

func TestNamesThatAreNotTextAreQuoted(t *testing.T) {
	simulated(t, func(t *testing.T, m telemetry, locker *distlock.Locker) {
		ctx, cancel := context.WithCancelCause(t.Context())
		cancel(fmt.Errorf("a cause with %s", "\xfe"))
		_, _, _ = locker.Do(ctx, "a\xff", work(0)), locker.Do(ctx, "a\xfe", work(0)), locker.Do(ctx, "é", work(0))
		const rest = " outcome=canceled 0s-0s Error"
		m.hasSpans(`distlock.wait mode=exclusive name="a\xff"`+rest, `distlock.wait mode=exclusive name="a\xfe"`+rest, `distlock.wait mode=exclusive name=é`+rest)
		for _, span := range m.spans.GetSpans() {
			if text := span.Status.Description; !utf8.ValidString(text) || !strings.Contains(text, "a cause") {
				t.Errorf("the status is %q", text)
			}
		}
	})
}

func TestRealStore(t *testing.T) {
	url := "redis://" + testserver.Redis(t).Address

	t.Run("an outage shows as renewal failures and a loss", func(t *testing.T) {
		m := newTelemetry(t)
		locker, link := locktest.OpenLinked(t, url+"?ttl=2s", m.option())
		lease := locktest.Lock(t, locker, "cut")
		link.Cut()
		locktest.Lost(t, lease, locktest.Timeout)
		_, _ = locker.Mutex("other").TryLock(t.Context())
		locktest.Eventually(t, "the outage is counted", func() bool {
			series := m.metrics()
			return series["distlock.renewal.failures mode=exclusive"] != "" && series["distlock.losses mode=exclusive"] == "1" &&
				series["distlock.wait.duration mode=exclusive outcome=unavailable"] != ""
		})
	})

	t.Run("a slow release does not move the hold's span", func(t *testing.T) {
		m := newTelemetry(t)
		locker, link := locktest.OpenLinked(t, url, m.option())
		lease := locktest.Lock(t, locker, "slow")
		granted := time.Now()
		link.Delay(100 * time.Millisecond)
		locktest.Must(t, lease.Unlock(t.Context()))
		if hold := m.spans.GetSpans()[1]; hold.StartTime.After(granted) || hold.EndTime.Before(granted) || hold.Status.Code != codes.Unset {
			t.Errorf("held at %v, but the span is from %v to %v", granted, hold.StartTime, hold.EndTime)
		}
	})
}

func TestGlobalProvidersAreTheDefault(t *testing.T) {
	m := newTelemetry(t)
	otel.SetTracerProvider(m.tracers)
	otel.SetMeterProvider(m.meters)
	locktest.Cycle(t, locktest.Open(t, "mem://", otellock.Instrument()), "job")
	if spans, series := m.spans.GetSpans(), m.metrics(); len(spans) != 2 || len(series) != 5 {
		t.Errorf("%d spans and %v", len(spans), series)
	}
}

func TestOnlyTheAPIIsLinked(t *testing.T) {
	linked := string(locktest.Succeeds(exec.Command("go", "list", "-deps", ".").Output())(t))
	if !strings.Contains(linked, "go.opentelemetry.io/otel/metric") || strings.Contains(linked, "go.opentelemetry.io/otel/sdk") {
		t.Errorf("it links:\n%s", linked)
	}
}

// The docs' alert for "nobody leads" is a sum of distlock.held, over the fleet, that is below 1.
func TestNobodyLeadsDuringAnOutage(t *testing.T) {
	leaders := otellock.WithGroup(func(name string) string {
		if name == "leader" {
			return "leader"
		}
		return ""
	})
	simulated(t, func(t *testing.T, m telemetry, locker *distlock.Locker) {
		shows := func(held, reachable string) {
			t.Helper()
			time.Sleep(time.Minute)
			series := m.metrics()
			if series["distlock.held group=leader mode=exclusive"] != held || series["distlock.store.reachable"] != reachable {
				t.Errorf("want %s held and reachable %s: %q", held, reachable, series)
			}
		}
		go func() {
			_ = locker.Lead(t.Context(), "leader", func(ctx context.Context) error { <-ctx.Done(); return nil })
		}()
		shows("1", "1")
		memlock.Fail(locker, distlock.ErrUnavailable)
		memlock.Lose(locker, "leader")
		shows("0", "0")
		memlock.Fail(locker, nil)
		shows("1", "1")
		locktest.Must(t, locker.Close())
		shows("0", "1")
	}, leaders)
}
