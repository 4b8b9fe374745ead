package idempotency_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/idempotency"
	_ "github.com/distlock/distlock/memlock"
)

func ExampleMiddleware() {
	locker, err := distlock.Open(context.Background(), "mem://")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = locker.Close() }()

	orders := 0
	mux := http.NewServeMux()
	mux.HandleFunc("POST /orders", func(w http.ResponseWriter, _ *http.Request) {
		orders++
		w.WriteHeader(http.StatusCreated)
		fmt.Fprint(w, "order ", orders)
	})
	handler := idempotency.Middleware(locker)(mux)

	for _, key := range []string{"8e03978e", "8e03978e", "40d5bc93"} {
		request, response := httptest.NewRequest("POST", "/orders", nil), httptest.NewRecorder()
		request.Header.Set("Idempotency-Key", key)
		handler.ServeHTTP(response, request)
		fmt.Println(response.Code, response.Body)
	}
	// Output:
	// 201 order 1
	// 201 order 1
	// 201 order 2
}
