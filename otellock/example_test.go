package otellock_test

import (
	"context"
	"fmt"
	"log"
	"strings"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/distlock/distlock"
	_ "github.com/distlock/distlock/memlock"
	"github.com/distlock/distlock/otellock"
)

func ExampleInstrument() {
	ctx, url, spans := context.Background(), "mem://", tracetest.NewInMemoryExporter()
	tracers := sdktrace.NewTracerProvider(sdktrace.WithSyncer(spans))

	locker, err := distlock.Open(ctx, url, otellock.Instrument(
		otellock.WithTracerProvider(tracers), // the global providers are the default
		otellock.WithGroup(func(name string) string {
			if strings.HasPrefix(name, "order:") {
				return "orders"
			}
			return "other"
		}),
	))
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = locker.Close() }()

	fmt.Println(locker.Do(ctx, "order:42", func(context.Context) error { return nil }))
	for _, span := range spans.GetSpans() {
		fmt.Println(span.Name)
	}
	// Output:
	// <nil>
	// distlock.wait
	// distlock.hold
}

func Example_withoutOpenTelemetry() {
	ctx, url := context.Background(), "mem://"
	locker, err := distlock.Open(ctx, url, distlock.WithHook(func(_ context.Context, event distlock.Event) {
		if event.Kind == distlock.EventAcquired {
			fmt.Println("acquired", event.Name)
		}
	}))
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = locker.Close() }()
	_ = locker.Do(ctx, "order:42", func(context.Context) error { return nil })
	// Output: acquired order:42
}
