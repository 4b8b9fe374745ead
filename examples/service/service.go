package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"sync/atomic"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/idempotency"
)

const leaderLock = "service:leader"

type service struct {
	locker  *distlock.Locker
	address string
	orders  string
	leader  atomic.Pointer[string] // nil while it is not known
}

func (s *service) routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /livez", func(http.ResponseWriter, *http.Request) {}) // a restart would not bring the store back
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, r *http.Request) {
		if err := s.locker.Ping(r.Context()); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		}
	})
	mux.HandleFunc("GET /leader", func(w http.ResponseWriter, _ *http.Request) {
		if leader := s.leader.Load(); leader != nil {
			fmt.Fprintln(w, *leader)
		} else {
			http.Error(w, "no leader is known", http.StatusServiceUnavailable)
		}
	})
	mux.HandleFunc("POST /orders", s.placeOrder)
	return idempotency.Middleware(s.locker, idempotency.WithKeyRequired())(mux)
}

// placeOrder sends Retry-After only if it has done nothing, so that the middleware does not keep such an answer.
func (s *service) placeOrder(w http.ResponseWriter, r *http.Request) {
	status, number := http.StatusServiceUnavailable, 0
	err := s.locker.Do(r.Context(), "service:orders", func(context.Context) (err error) {
		status = http.StatusInternalServerError
		number, err = s.appendOrder(r.URL.Query().Get("item"))
		return err
	}, distlock.WithWait(5*time.Second))
	if number == 0 {
		if status == http.StatusServiceUnavailable {
			w.Header().Set("Retry-After", "1")
		}
		http.Error(w, err.Error(), status)
		return
	}
	w.WriteHeader(http.StatusCreated)
	fmt.Fprintln(w, "order", number)
}

// appendOrder reads the file and then writes it, so its numbers are unique only under the lock.
func (s *service) appendOrder(item string) (number int, err error) {
	file, err := os.OpenFile(s.orders, os.O_RDWR|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return 0, err
	}
	earlier, err := io.ReadAll(file)
	number = bytes.Count(earlier, []byte("\n")) + 1
	if err == nil {
		_, err = fmt.Fprintf(file, "%d %q\n", number, item)
	}
	if err = errors.Join(err, file.Close()); err != nil {
		return 0, err
	}
	return number, nil
}

func (s *service) lead(ctx context.Context) error {
	return s.locker.Lead(ctx, leaderLock, func(ctx context.Context) error {
		slog.Info("leading") // a real leader would work here until ctx ends
		<-ctx.Done()
		return nil
	}, distlock.WithLabel(s.address))
}

func (s *service) followLeader(ctx context.Context) {
	for line, err := range s.locker.Watch(ctx, leaderLock) {
		if err == nil && len(line.Holders) > 0 && line.Holders[0].Owner != "" {
			s.leader.Store(&line.Holders[0].Owner)
		} else {
			s.leader.Store(nil)
		}
	}
}
