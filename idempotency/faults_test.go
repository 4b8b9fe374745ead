package idempotency_test

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/idempotency"
	"github.com/distlock/distlock/internal/faultnet"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/internal/timing"
	_ "github.com/distlock/distlock/redislock"
)

func logged(log *locktest.Log) idempotency.Option {
	return idempotency.WithLogger(slog.New(slog.NewTextHandler(log, nil)))
}

func TestRepeatWhileTheFirstRunsGets409(t *testing.T) {
	var s *service
	s = serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Idempotency-Key") == "k" {
			if s.refuses(call{}, 409, "still being processed").header.Get("Retry-After") != "1" {
				t.Error("no Retry-After")
			}
			s.answers(keyed("unrelated"), 200, "done")
		}
		fmt.Fprint(w, "done")
	})
	s.answers(call{}, 200, "done")
	s.answers(call{}, 200, "done")
	s.ran(2)
}

func TestClientThatDisconnectsDoesNotAbandonTheWork(t *testing.T) {
	ctx, hangUp := context.WithCancel(t.Context())
	outer := make(chan context.Context, 1)
	s := serveWith(t, before(func(_ http.ResponseWriter, r *http.Request) {
		if ctx.Err() == nil {
			outer <- r.Context()
		}
	}, idempotency.Middleware(memory(t))), func(w http.ResponseWriter, r *http.Request) {
		hangUp()
		<-(<-outer).Done()
		for range 100 {
			if _, err := fmt.Fprint(w, "."); err != nil || r.Context().Err() != nil {
				return
			}
			w.(http.Flusher).Flush()
		}
		fmt.Fprint(w, r.Context().Value(http.ServerContextKey) != nil)
	})
	if _, err := (call{}).send(ctx, s.url); err == nil {
		t.Fatal("the client did not hang up")
	}
	if got := s.settled(call{}); got.status != 200 || len(got.body) != 104 || got.body[100:] != "true" {
		t.Errorf("got %+v", got)
	}
	s.ran(1)
}

func TestPanicFreesTheKey(t *testing.T) {
	for name, fail := range map[string]func(http.ResponseWriter){
		"panic":      func(w http.ResponseWriter) { fmt.Fprint(w, "half"); panic("boom") },
		"abort":      func(http.ResponseWriter) { panic(http.ErrAbortHandler) },
		"bad status": func(w http.ResponseWriter) { w.WriteHeader(0) },
	} {
		t.Run(name, func(t *testing.T) {
			var s *service
			s = serveWith(t, func(next http.Handler) http.Handler {
				guarded := idempotency.Middleware(memory(t))(next)
				return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					defer func() {
						if recover() != nil {
							http.Error(w, "recovered", 500)
						}
					}()
					guarded.ServeHTTP(w, r)
				})
			}, func(w http.ResponseWriter, _ *http.Request) {
				if s.runs.Load() == 1 {
					fail(w)
				}
				fmt.Fprint(w, "whole")
			})
			s.answers(call{}, 500, "recovered\n")
			s.answers(call{}, 200, "whole")
			s.answers(call{}, 200, "whole")
			s.ran(2)
		})
	}
}

func TestServersDeadlineStaysAndNoResponseIsNotSuccess(t *testing.T) {
	s := serveWith(t, func(next http.Handler) http.Handler {
		guarded := idempotency.Middleware(memory(t))(next)
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			guarded.ServeHTTP(w, r.WithContext(locktest.Within(t, time.Millisecond)))
		})
	}, func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
	s.ask(call{}).isProblem(t, 500, "may or may not have taken effect")
	s.refuses(call{}, 500, "may or may not have taken effect")
}

func TestResponseIsSentEvenIfItCannotBeKept(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log locktest.Log
		full := locktest.HookedResults{BeforeSave: func() error { return driver.ErrUnavailable }}
		client, began := httptest.NewRecorder(), time.Now()
		idempotency.Middleware(locktest.OpenWithResults(t, "mem://", format.LargeResult, full.Around), logged(&log))(http.HandlerFunc(
			func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(201) })).ServeHTTP(client, call{}.request(t.Context(), ""))
		if client.Code != 201 || !log.Has("may run twice") || time.Since(began) > 12*time.Second {
			t.Errorf("got %d after %v", client.Code, time.Since(began))
		}
	})
}

func TestFaultsOfARealStore(t *testing.T) {
	open := func(t *testing.T) (*distlock.Locker, *faultnet.Network) {
		return locktest.OpenLinked(t, "redis://"+testserver.Redis(t).Address+"?ttl=2s")
	}
	timing.Run(t, "an outage gets 503 and runs nothing", func(t *testing.T) {
		var log locktest.Log
		locker, link := open(t)
		s := serveWith(t, idempotency.Middleware(locker, logged(&log)), nil)
		s.answers(keyed("old"), 201, "run 1")
		for _, fault := range []func(){link.Blackhole, link.Cut} {
			fault()
			s.refuses(keyed("old"), 503, "nothing was done")
			if s.refuses(keyed("new"), 503, "nothing was done").header.Get("Retry-After") != "1" || !log.Has("store unavailable") {
				t.Error("no Retry-After, or the cause was not logged")
			}
		}
		link.Heal()
		locktest.Eventually(t, "the store is back", func() bool { return s.ask(keyed("new")).body == "run 2" })
		s.answers(keyed("old"), 201, "run 1")
		locktest.Must(t, locker.Close())
		s.refuses(keyed("late"), 503, "nothing was done")
	})

	t.Run("a lost lock ends the handler's context", func(t *testing.T) {
		var log locktest.Log
		locker, link := open(t)
		s := serveWith(t, idempotency.Middleware(locker, logged(&log)), func(w http.ResponseWriter, r *http.Request) {
			link.Blackhole()
			defer link.Heal()
			<-r.Context().Done()
			http.Error(w, context.Cause(r.Context()).Error(), 500)
		})
		if s.answers(call{}, 500, distlock.ErrLost.Error()+"\n"); !log.Has("may run twice") {
			t.Error("the loss was not logged")
		}
	})
}

func TestServiceStartsBeforeItsStore(t *testing.T) {
	server := testserver.Redis(t)
	server.Kill()
	s := serveWith(t, idempotency.Middleware(locktest.Open(t, "redis://"+server.Address+"?ttl=2s&connect=lazy")), nil)
	s.refuses(call{}, 503, "nothing was done")
	server.Start()
	locktest.Eventually(t, "the store is up", func() bool { return s.ask(call{}).body == "run 1" })
	s.answers(call{}, 201, "run 1")
}

// The innermost request has the outermost one's key, and a context that comes from that key's lock.
func TestRequestNestedInItsOwnKeyGets409(t *testing.T) {
	var handler http.Handler
	handler = idempotency.Middleware(memory(t))(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		other := map[string]string{"a": "b", "b": "a"}[r.Header.Get("Idempotency-Key")]
		handler.ServeHTTP(w, keyed(other).request(r.Context(), ""))
	}))
	client := httptest.NewRecorder()
	if handler.ServeHTTP(client, keyed("a").request(t.Context(), "")); client.Code != 409 {
		t.Errorf("got %d", client.Code)
	}
}
