package idempotency_test

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/distlock/distlock/idempotency"
	"github.com/distlock/distlock/internal/testkit/locktest"
)

func TestResponseThatIsTurnedDownLeavesTheKeyFree(t *testing.T) {
	var (
		log locktest.Log
		s   *service
	)
	s = serve(t, func(w http.ResponseWriter, _ *http.Request) {
		switch s.runs.Load() {
		case 1:
			http.Error(w, "busy", http.StatusServiceUnavailable)
		case 2:
			w.Header().Set("Retry-After", "1")
			http.Error(w, "slow down", http.StatusTooManyRequests)
			w.(http.Flusher).Flush()
		default:
			http.Error(w, "broken", 500)
		}
	}, logged(&log), idempotency.WithKeepIf(func(status int, header http.Header) bool { return status != 503 && header.Get("Retry-After") == "" }))
	s.answers(call{}, 503, "busy\n")
	s.answers(call{}, 429, "slow down\n")
	s.answers(call{}, 500, "broken\n")
	s.answers(call{}, 500, "broken\n")
	if s.ran(3); log.Has("idempotency") {
		t.Error("a warning was logged")
	}
}

func TestOnlyAResponseThatInvitesARetryIsNotKeptByDefault(t *testing.T) {
	type reply struct {
		status     int
		retryAfter bool
	}
	for r, runs := range map[reply]int32{
		{401, false}: 2, {408, false}: 2, {425, false}: 2, {429, false}: 2, {429, true}: 2, {503, true}: 2,
		{503, false}: 1, {202, true}: 1, {400, false}: 1, {403, false}: 1, {409, true}: 1, {500, true}: 1, {502, false}: 1, {504, false}: 1,
	} {
		t.Run(fmt.Sprint(r), func(t *testing.T) {
			s := serve(t, func(w http.ResponseWriter, _ *http.Request) {
				if r.retryAfter {
					w.Header().Set("Retry-After", "1")
				}
				w.WriteHeader(r.status)
			})
			s.answers(call{}, r.status, "")
			s.answers(call{}, r.status, "")
			s.ran(runs)
		})
	}
}

func TestTimeoutIsKeptWhileTheWorkGoesOn(t *testing.T) {
	slow := http.TimeoutHandler(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { <-t.Context().Done() }), time.Millisecond, "late")
	outer := func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Retry-After", "1") } // it says nothing about the handler
	s := serveWith(t, before(outer, idempotency.Middleware(memory(t))), slow.ServeHTTP)
	s.answers(call{}, 503, "late")
	s.answers(call{}, 503, "late")
	s.ran(1)
}
