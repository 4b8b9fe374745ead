package otellock

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/distlock/distlock"
)

type metrics struct {
	wait, hold              metric.Float64Histogram
	waiters, held           metric.Int64UpDownCounter
	reachable               metric.Int64Gauge
	renewalFailures, losses metric.Int64Counter
}

func newMetrics(meter metric.Meter) (m metrics) {
	// The default buckets are made for milliseconds.
	seconds := metric.WithExplicitBucketBoundaries(.0005, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10,
		30, 60, 300, 1800)
	var errs [7]error
	m.wait, errs[0] = meter.Float64Histogram("distlock.wait.duration", metric.WithUnit("s"), seconds,
		metric.WithDescription("Time from asking for a lock to having it or giving up."))
	m.hold, errs[1] = meter.Float64Histogram("distlock.hold.duration", metric.WithUnit("s"), seconds,
		metric.WithDescription("Time from having a lock to unlocking it."))
	m.waiters, errs[2] = meter.Int64UpDownCounter("distlock.waiters", metric.WithUnit("{waiter}"),
		metric.WithDescription("Callers in this process that are waiting for a lock."))
	m.renewalFailures, errs[3] = meter.Int64Counter("distlock.renewal.failures", metric.WithUnit("{failure}"),
		metric.WithDescription("Attempts to renew a lease that failed."))
	m.losses, errs[4] = meter.Int64Counter("distlock.losses", metric.WithUnit("{lease}"),
		metric.WithDescription("Leases that were lost before they were unlocked."))
	m.held, errs[5] = meter.Int64UpDownCounter("distlock.held", metric.WithUnit("{lease}"),
		metric.WithDescription("Leases in this process that are neither unlocked nor lost."))
	m.reachable, errs[6] = meter.Int64Gauge("distlock.store.reachable",
		metric.WithDescription("0 during an outage of the store, and otherwise 1."))
	if err := errors.Join(errs[:]...); err != nil {
		otel.Handle(err) // the instruments are still usable
	}
	m.reachable.Record(context.Background(), 1)
	return m
}

func (m metrics) record(ctx context.Context, event distlock.Event, labels []attribute.KeyValue) {
	labelled := metric.WithAttributes(labels...)
	switch event.Kind {
	case distlock.EventWaiting:
		m.waiters.Add(ctx, 1, labelled)
	case distlock.EventAcquired, distlock.EventGaveUp:
		m.waiters.Add(ctx, -1, labelled)
		m.wait.Record(ctx, event.Duration.Seconds(), labelled, metric.WithAttributes(outcome(event)))
		if event.Kind == distlock.EventAcquired {
			m.held.Add(ctx, 1, labelled)
		}
	case distlock.EventReleased:
		if !errors.Is(event.Err, distlock.ErrLost) { // EventLost counts that one
			m.held.Add(ctx, -1, labelled)
		}
		m.hold.Record(ctx, event.Duration.Seconds(), labelled, metric.WithAttributes(outcome(event)))
	case distlock.EventRenewalFailed:
		m.renewalFailures.Add(ctx, 1, labelled)
	case distlock.EventLost:
		m.held.Add(ctx, -1, labelled)
		m.losses.Add(ctx, 1, labelled)
	case distlock.EventUnavailable:
		m.reachable.Record(ctx, 0)
	case distlock.EventRecovered:
		m.reachable.Record(ctx, 1)
	}
}
