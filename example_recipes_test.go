package distlock_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/distlock/distlock"
)

func ExampleLeaseFrom() {
	locker := openInMemory()
	defer func() { _ = locker.Close() }()
	ctx, shutDown := context.WithCancel(context.Background())
	consume := func(ctx context.Context) { shutDown(); <-ctx.Done() }
	flush := func(ctx context.Context) error { fmt.Println("still held:", ctx.Err() == nil); return nil }

	err := locker.Lead(ctx, "consumer", func(ctx context.Context) error {
		consume(ctx) // until a shutdown or a loss
		lease, _ := distlock.LeaseFrom(ctx, "consumer")
		return flush(lease.Context()) // a shutdown does not end this context, but a loss does
	})
	fmt.Println(err)
	// Output:
	// still held: true
	// distlock: lead "consumer": context canceled
}

func Example_finishingARequestInTheBackground() {
	locker := openInMemory()
	export := func(ctx context.Context) error { fmt.Println("exporting:", ctx.Err() == nil); return ctx.Err() }

	handler := func(w http.ResponseWriter, r *http.Request) {
		lease, err := locker.Mutex("export").TryLock(r.Context()) // the lease outlives the request
		if err != nil {
			http.Error(w, "try again later", http.StatusServiceUnavailable)
			return
		}
		go func() {
			defer func() { _ = lease.Unlock(context.Background()) }()
			if err := export(lease.Context()); err != nil {
				log.Print(err)
			}
		}()
		w.WriteHeader(http.StatusAccepted)
	}

	request, end := context.WithCancel(context.Background())
	response := httptest.NewRecorder()
	handler(response, httptest.NewRequestWithContext(request, "POST", "/export", nil))
	end()
	fmt.Println(locker.Shutdown(context.Background()), response.Code) // Shutdown waits for the export
	// Output:
	// exporting: true
	// <nil> 202
}
