// Package idempotency is net/http middleware that runs a handler once for each
// Idempotency-Key, among all the processes that share a store, and replays its
// response. It follows the IETF draft of that header, and is built on package once.
//
// docs/idempotency.md has the answers that a client can get, and the limits.
package idempotency

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/once"
)

// saveTimeout bounds how long a response is held back if the store renews locks but cannot save results.
const saveTimeout = 10 * time.Second

// errNotKept stops package once from storing a response that is turned down.
var errNotKept = errors.New("the response is not to be kept")

// Middleware guards the POST and PATCH requests that have an Idempotency-Key.
// The first runs the handler, and a repeat gets the same status, headers and
// body. That includes errors, except those that say that nothing was done; see [WithKeepIf].
// A repeat gets 409 while the first runs, and 422 if its method, path, query, body or
// caller differ; see [WithCaller]. A query, a form or JSON may be serialised anew, and a
// multipart body may have a new boundary. If the store cannot be read, the answer
// is 503 and the handler does not run.
//
// The handler's context ends if the key's lock is lost, but not when the client
// disconnects. A panic frees the key. A response that does not fit in the
// Locker's Guarantees().ResultBytes is sent once, and a repeat gets 410.
//
// Middleware panics if the store keeps no results, or an option is out of range.
func Middleware(locker *distlock.Locker, options ...Option) func(http.Handler) http.Handler {
	config := newConfig(options)
	if locker.Guarantees().ResultBytes == 0 {
		panic(fmt.Errorf("idempotency: %w: this store cannot keep responses; docs/guarantees.md shows which stores keep results", errors.ErrUnsupported))
	}
	return func(next http.Handler) http.Handler { return &middleware{config, locker, next} }
}

type middleware struct {
	config
	locker *distlock.Locker
	next   http.Handler
}

// heldKey is the context key for the Idempotency-Key whose lock an outer middleware already holds.
type heldKey struct{}

func (m *middleware) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	values := r.Header.Values(keyHeader)
	if r.Method != http.MethodPost && r.Method != http.MethodPatch || len(values) == 0 && !m.keyRequired {
		m.next.ServeHTTP(w, r)
		return
	}
	key, refusal := parseKey(values)
	if refusal != "" {
		writeProblem(w, http.StatusBadRequest, refusal)
		return
	}
	if r.Context().Value(heldKey{}) == key {
		m.next.ServeHTTP(w, r)
		return
	}
	body, err := io.ReadAll(http.MaxBytesReader(w, cmp.Or[io.ReadCloser](r.Body, http.NoBody), m.requestBytes))
	var upload []byte
	if err == nil {
		upload, err = uploadContent(r, body)
	}
	if tooLarge, ok := errors.AsType[*http.MaxBytesError](err); ok {
		writeProblem(w, http.StatusRequestEntityTooLarge, fmt.Sprintf("A request with an Idempotency-Key may have a body of up to %d bytes.", tooLarge.Limit))
	} else if err != nil {
		writeProblem(w, http.StatusBadRequest, "The request's body could not be read. Send it again with the same Idempotency-Key.")
	} else {
		m.serveOnce(w, r, key, body, upload)
	}
}

// withBody returns a copy of r whose body can be read again.
func withBody(ctx context.Context, r *http.Request, body []byte) *http.Request {
	r = r.WithContext(ctx)
	r.Body = io.NopCloser(bytes.NewReader(body))
	return r
}

func (m *middleware) serveOnce(w http.ResponseWriter, r *http.Request, key string, body, upload []byte) {
	entry := newEntry(key, m.caller(withBody(r.Context(), r, body)), r, body, upload)
	ctx, cancel := context.WithCancel(context.WithValue(context.WithoutCancel(r.Context()), heldKey{}, key))
	defer cancel()
	var (
		first  *recorder
		saving *time.Timer
	)
	record, err := once.TryDo(ctx, m.locker, entry.name, m.keep, func(ctx context.Context) ([]byte, error) {
		limit := m.locker.Guarantees().ResultBytes // a lazy Locker knows its store only now
		first = newRecorder(w, limit)
		m.handle(ctx, first, r, body)
		response := first.finish()
		if !m.keeps(response, first.frozen) {
			return nil, errNotKept
		}
		saving = time.AfterFunc(saveTimeout, cancel)
		return entry.seal(response, limit), nil
	})
	switch {
	case errors.Is(err, errNotKept):
		first.deliver()
	case first != nil:
		saving.Stop()
		if err != nil {
			m.logger.WarnContext(ctx, "idempotency: the handler ran, and may run twice for this key", "error", err)
		}
		first.deliver()
	case errors.Is(err, distlock.ErrLocked):
		writeProblem(w, http.StatusConflict, "A request with this Idempotency-Key is still being processed. Repeat it later.")
	case err != nil && !errors.Is(err, format.ErrDamaged):
		m.logger.WarnContext(ctx, "idempotency: the store could not be read, so the handler did not run", "error", err)
		writeProblem(w, http.StatusServiceUnavailable, "The Idempotency-Key could not be checked, so nothing was done. Repeat the request later with the same key.")
	default:
		m.replay(ctx, w, entry, record)
	}
}

// handle runs the handler with the request's deadline, which the server set, but without the
// request's cancellation, which may come from the client.
func (m *middleware) handle(ctx context.Context, w *recorder, r *http.Request, body []byte) {
	if deadline, limited := r.Context().Deadline(); limited {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline)
		defer cancel()
	}
	inner := withBody(ctx, r, body)
	defer func() {
		if inner.MultipartForm != nil && r.MultipartForm == nil {
			_ = inner.MultipartForm.RemoveAll() // the server does this only for its own copy
		}
	}()
	m.next.ServeHTTP(w, inner)
	if w.status == 0 && ctx.Err() != nil { // an empty response would be stored as 200
		writeProblem(w, http.StatusInternalServerError, "The request was interrupted, and may or may not have taken effect.")
	}
}

func (m *middleware) replay(ctx context.Context, w http.ResponseWriter, entry entry, record []byte) {
	kept, err := entry.open(record)
	switch {
	case errors.Is(err, errOtherCaller):
		writeProblem(w, http.StatusUnprocessableEntity, "This Idempotency-Key was used with other credentials, or for another user, tenant or host name. Repeat a request with the same credentials, and give a new request a new key.")
	case errors.Is(err, errOtherRequest):
		writeProblem(w, http.StatusUnprocessableEntity, "This Idempotency-Key was used with another method, path, query or body. Give a new request a new key.")
	case err != nil:
		m.logger.WarnContext(ctx, "idempotency: a record could not be read", "key", entry.name, "error", err)
		writeProblem(w, http.StatusInternalServerError, "What is kept for this Idempotency-Key could not be read, so nothing was done.")
	case kept.tooLarge:
		writeProblem(w, http.StatusGone, fmt.Sprintf("The request was processed and answered with status %d, but that response was too large to keep. It will not be processed again with this Idempotency-Key.", kept.status))
	default:
		kept.header.applyTo(w.Header())
		w.Header().Set(replayedHeader, "true")
		kept.trailer.announceIn(w.Header())
		w.WriteHeader(kept.status)
		_, _ = w.Write(kept.body)
		kept.trailer.applyTo(w.Header())
	}
}
