// Package otellock reports a Locker's waits, holds, losses and outages to OpenTelemetry,
// as spans and metrics. docs/observability.md lists them.
package otellock

import (
	"cmp"
	"context"
	"errors"
	"strconv"
	"unicode/utf8"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/distlock/distlock"
)

const scope = "github.com/distlock/distlock/otellock"

// An Option configures [Instrument].
type Option func(*config)

type config struct {
	tracers trace.TracerProvider
	meters  metric.MeterProvider
	group   func(name string) string
}

// WithTracerProvider sends spans to provider, in place of the global one.
func WithTracerProvider(provider trace.TracerProvider) Option {
	return func(c *config) { c.tracers = provider }
}

// WithMeterProvider sends metrics to provider, in place of the global one.
func WithMeterProvider(provider metric.MeterProvider) Option {
	return func(c *config) { c.meters = provider }
}

// WithGroup adds the attribute distlock.group to metrics and spans. Its value is what group
// returns for the lock's name, and it is left out if that is "". Each value creates new time
// series, so return few values, and always the same one for a name.
func WithGroup(group func(name string) string) Option {
	return func(c *config) { c.group = group }
}

// Instrument returns an option for [distlock.Open], or for a backend's New.
// Spans carry the lock's name. Metrics do not, unless [WithGroup] maps it.
func Instrument(options ...Option) distlock.Option {
	var c config
	for _, option := range options {
		option(&c)
	}
	tracer := cmp.Or(c.tracers, otel.GetTracerProvider()).Tracer(scope)
	metrics := newMetrics(cmp.Or(c.meters, otel.GetMeterProvider()).Meter(scope))
	return distlock.WithHook(func(ctx context.Context, event distlock.Event) {
		labels := c.labels(event)
		metrics.record(ctx, event, labels)
		recordSpan(ctx, tracer, event, labels)
	})
}

// labels returns the attributes that have few enough values for metrics.
func (c config) labels(event distlock.Event) []attribute.KeyValue {
	mode := "exclusive"
	if event.Shared {
		mode = "shared"
	} else if event.Once {
		mode = "once"
	}
	labels := []attribute.KeyValue{attribute.String("distlock.mode", mode)}
	if c.group != nil && event.Name != "" {
		if group := c.group(event.Name); group != "" {
			labels = append(labels, attribute.String("distlock.group", text(group)))
		}
	}
	return labels
}

// outcome says how a wait or a hold ended.
func outcome(event distlock.Event) attribute.KeyValue {
	const key = attribute.Key("distlock.outcome")
	switch err := event.Err; {
	case event.Kind == distlock.EventAcquired:
		return key.String("acquired")
	case err == nil:
		return key.String("released")
	case errors.Is(err, distlock.ErrUnavailable): // before the context's errors, which may come with it
		return key.String("unavailable")
	case errors.Is(err, distlock.ErrLocked):
		return key.String("locked")
	case errors.Is(err, distlock.ErrClosed):
		return key.String("closed")
	case errors.Is(err, context.DeadlineExceeded):
		return key.String("timeout")
	case errors.Is(err, context.Canceled): // before ErrLost, which may be an outer lease's
		return key.String("canceled")
	case errors.Is(err, distlock.ErrLost):
		return key.String("lost")
	}
	return key.String("error")
}

// text quotes a string that is not UTF-8, since one such string makes an exporter fail its whole batch.
func text(s string) string {
	if utf8.ValidString(s) {
		return s
	}
	return strconv.Quote(s)
}
