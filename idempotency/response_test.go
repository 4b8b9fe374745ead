package idempotency_test

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/distlock/distlock/idempotency"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/testkit/locktest"
)

// Each handler answers without the middleware, then for a new key, and then by replay.
func TestResponseIsAsWithoutTheMiddleware(t *testing.T) {
	for name, handler := range map[string]http.HandlerFunc{
		"silent":       func(http.ResponseWriter, *http.Request) {},
		"sniffed":      func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "<html>") },
		"client error": func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "no funds", http.StatusPaymentRequired) },
		"server error": func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "broken", 500) },
		"no content":   func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(204); fmt.Fprint(w, "dropped") },
		"hints first": func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(103)
			w.WriteHeader(201)
			w.WriteHeader(500)
		},
		"bytes": func(w http.ResponseWriter, _ *http.Request) {
			w.Header()["Set-Cookie"] = []string{"b=2", "a=1"}
			w.Header()["Content-Type"] = nil
			w.Header().Set("X-Latin", "caf\xe9: 1")
			w.Header().Set("X-Empty", "")
			w.Header().Add("Vary", "Accept")
			w.Header().Set("Cache-Control", "private")
			w.Header().Del("X-Frame-Options")
			fmt.Fprint(w, "\x00\xff")
			w.Header().Set("X-Too-Late", "1")
		},
		"a trailer after a flush": func(w http.ResponseWriter, _ *http.Request) {
			fmt.Fprint(w, "body")
			w.(http.Flusher).Flush()
			w.Header().Set(http.TrailerPrefix+"X-Sum", "7")
		},
		"a flush before the body": func(w http.ResponseWriter, _ *http.Request) {
			w.(http.Flusher).Flush()
			fmt.Fprint(w, "<html>")
			w.Header().Set(http.TrailerPrefix+"X-Sum", "7")
		},
		"trailers": func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Trailer", "X-Sum")
			fmt.Fprint(w, "body")
			w.Header().Set("X-Sum", "7")
			w.Header().Set(http.TrailerPrefix+"X-Unannounced", "8")
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := serveWith(t, before(func(w http.ResponseWriter, _ *http.Request) {
				w.Header().Set("Date", "fixed")
				w.Header().Set("Vary", "Origin")
				w.Header().Set("Cache-Control", "no-store")
				w.Header().Set("X-Frame-Options", "DENY")
			}, idempotency.Middleware(memory(t))), handler)
			want := s.ask(keyed())
			if got := s.ask(call{}); !reflect.DeepEqual(got, want) {
				t.Errorf("first:\n got %+v\nwant %+v", got, want)
			}
			want.header.Set("Idempotent-Replayed", "true")
			if got := s.ask(call{}); !reflect.DeepEqual(got, want) {
				t.Errorf("replay:\n got %+v\nwant %+v", got, want)
			}
			s.ran(2)
		})
	}
}

func TestOuterHeadersAreNotReplayed(t *testing.T) {
	var requests atomic.Int32
	s := serveWith(t, before(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Set-Cookie", fmt.Sprint("request=", requests.Add(1)))
	}, idempotency.Middleware(memory(t))), func(w http.ResponseWriter, _ *http.Request) { w.Header().Add("Set-Cookie", "cart=empty") })
	for _, want := range []string{"[request=1 cart=empty]", "[request=2 cart=empty]"} {
		if got := fmt.Sprint(s.ask(call{}).header["Set-Cookie"]); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestResponsePastTheLimitIsSentOnceAndNotMadeAgain(t *testing.T) {
	for _, limit := range []int{format.SmallResult, format.LargeResult} {
		const overhead = 100 // as the docs say
		for size, kept := range map[int]bool{limit - overhead: true, limit - 1: false, limit + 1: false, 5*limit + 3: false} {
			for _, piece := range []int{1000, size} {
				body := strings.Repeat("0123456", size)[:size]
				s := serveWith(t, idempotency.Middleware(locktest.OpenWithResults(t, "mem://", limit, nil)), func(w http.ResponseWriter, _ *http.Request) {
					w.WriteHeader(201)
					for rest := body; rest != ""; rest = rest[min(piece, len(rest)):] {
						_, _ = io.WriteString(w, rest[:min(piece, len(rest))])
					}
				})
				if s.answers(call{}, 201, body); kept {
					s.answers(call{}, 201, body)
				} else {
					s.refuses(call{}, 410, "status 201, but that response was too large")
					s.refuses(call{body: "other"}, 422, "another method")
				}
				s.ran(1)
			}
		}
	}
}

func TestHeadersCountTowardsTheLimit(t *testing.T) {
	large := strings.Repeat("x", format.SmallResult)
	s := serveWith(t, idempotency.Middleware(locktest.OpenWithResults(t, "mem://", format.SmallResult, nil)),
		func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("X-Large", large) })
	if s.answers(call{}, 200, "").header.Get("X-Large") != large {
		t.Error("the first response lacks its header")
	}
	s.refuses(call{}, 410, "too large")
}

func TestResponseEndsOnlyOnceItIsKept(t *testing.T) {
	for size, sentEarly := range map[int]int{10: 0, 2 * format.SmallResult: 2*format.SmallResult - 1} {
		client, sent := httptest.NewRecorder(), -1
		saving := locktest.HookedResults{BeforeSave: func() error { sent = client.Body.Len(); return nil }}
		idempotency.Middleware(locktest.OpenWithResults(t, "mem://", format.SmallResult, saving.Around))(http.HandlerFunc(
			func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(make([]byte, size)) })).ServeHTTP(client, call{}.request(t.Context(), ""))
		if sent != sentEarly || client.Body.Len() != size {
			t.Errorf("of %d bytes, %d were sent before the record and %d in all", size, sent, client.Body.Len())
		}
	}
}

func TestFlushedResponseStreamsAndIsReplayedWhole(t *testing.T) {
	heard := make(chan struct{})
	s := serve(t, func(w http.ResponseWriter, _ *http.Request) {
		control := http.NewResponseController(w)
		if _, _, err := control.Hijack(); !errors.Is(err, http.ErrNotSupported) {
			t.Errorf("Hijack: %v", err)
		}
		fmt.Fprintln(w, "one", control.SetWriteDeadline(time.Now().Add(time.Hour)))
		w.(http.Flusher).Flush()
		select {
		case <-heard:
		case <-t.Context().Done():
		}
		fmt.Fprint(w, "two")
	})
	response, err := client.Do(call{}.request(t.Context(), s.url))
	locktest.Must(t, err)
	defer func() { _ = response.Body.Close() }()
	stream := bufio.NewReader(response.Body)
	first := locktest.Succeeds(stream.ReadString('\n'))(t)
	close(heard)
	if got := first + string(locktest.Succeeds(io.ReadAll(stream))(t)); got != "one <nil>\ntwo" {
		t.Errorf("got %q", got)
	}
	s.answers(call{}, 200, "one <nil>\ntwo")
	s.ran(1)
}
