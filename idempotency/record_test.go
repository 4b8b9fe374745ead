package idempotency_test

import (
	"bytes"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/idempotency"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/once"
)

func sum(text string) []byte {
	digest := sha256.Sum256([]byte(text))
	return digest[:]
}

// list joins fields of under 128 bytes.
func list(fields ...string) (joined string) {
	for _, field := range fields {
		joined += string([]byte{byte(len(field))}) + field
	}
	return joined
}

func short(text string) string { return base64.StdEncoding.EncodeToString(sum(text)[:12]) }

// keptUnder returns the result under a key of package once, after offering one.
func keptUnder(t *testing.T, locker *distlock.Locker, key string, offered []byte) []byte {
	return locktest.Succeeds(once.Do(t.Context(), locker, key, time.Hour, func(context.Context) ([]byte, error) { return offered, nil }))(t)
}

func TestStoredFormat(t *testing.T) {
	const edits, rest = "\x05X-Old\x18Set-Cookie\nsession=fresh", "\x10\x0fTrailer:X-Sum\n7" + "\x05token"
	fingerprint, content := string(sum("\x04POST\x0b/orders?n=1\x04body\x00")), short("\x04POST\x07/orders\x03n=1\x05bytes\x04body\x00")
	for _, format := range []struct {
		header               http.Header
		padding              int
		name, secret, caller string
	}{
		{http.Header{"Authorization": {"Bearer a"}}, 0, "\x04name\x01k\x00", "\x06secret\x01k\x00\x0dauthorization\x08Bearer a", short("")},
		{http.Header{"Cookie": {"b=2; a=1"}}, 0, "\x04name\x01k\x00", "\x06secret\x01k\x00\x06cookie\x03a=1\x03b=2", short("")},
		{http.Header{"X-User": {"u7"}}, 0, "\x04name\x01k\x02u7", "\x06secret\x01k\x02u7", ""},
		{
			http.Header{"X-Api-Key": {"k1"}, "X-Forwarded-Host": {"A.test:8"}}, format.LargeResult,
			"\x04name\x01k\x00", "\x06secret\x01k\x00\x06cookie", short("\x04host\x06a.test\x09x-api-key\x02k1"),
		},
	} {
		marks := list(":content:" + content)
		if format.caller != "" {
			marks += list(":caller:" + format.caller)
		}
		current, earlier := list(fingerprint, "201", marks+edits)+rest, list(fingerprint, "201", edits)+rest
		if format.padding > 0 {
			current, earlier = list(content+":caller:"+format.caller, "201"), list(fingerprint, "201")
		}
		start := func(locker *distlock.Locker) *service {
			return serveWith(t, before(func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("X-Old", "1") },
				idempotency.Middleware(locker, idempotency.WithCaller(func(r *http.Request) string { return r.Header.Get("X-User") }))),
				func(w http.ResponseWriter, _ *http.Request) {
					w.Header().Del("X-Old")
					w.Header().Set("Set-Cookie", "session=fresh")
					w.WriteHeader(201)
					_, _ = w.Write(append([]byte("token"), make([]byte, format.padding)...))
					w.Header().Set(http.TrailerPrefix+"X-Sum", "7")
				})
		}
		request, key := call{path: "/orders?n=1", body: "body", header: format.header}, fmt.Sprintf("distlock.idempotency:%x", sum(format.name))
		gcm := locktest.Succeeds(cipher.NewGCM(locktest.Succeeds(aes.NewCipher(sum(format.secret)))(t)))(t)

		written := memory(t)
		start(written).ask(request)
		record := keptUnder(t, written, key, make([]byte, 13))
		plain, err := gcm.Open(nil, record[1:13], record[13:], nil)
		if record[0] != 1 || err != nil || string(plain) != current {
			t.Fatalf("version %d, %v:\n got %q\nwant %q", record[0], err, plain, current)
		}
		for _, secret := range []string{"Bearer a", "a=1", "session=fresh", "token"} {
			if bytes.Contains(record, []byte(secret)) {
				t.Errorf("%q is stored in the clear", secret)
			}
		}

		read := memory(t)
		keptUnder(t, read, key, gcm.Seal([]byte("\x01twelve bytes"), []byte("twelve bytes"), []byte(earlier), nil))
		if s := start(read); format.padding > 0 {
			s.refuses(request, 410, "status 201")
		} else if got := s.answers(request, 201, "token"); got.header.Get("Set-Cookie") != "session=fresh" || s.runs.Load() != 0 {
			t.Errorf("got %+v after %d runs", got, s.runs.Load())
		}
	}
}

func TestUnreadableRecordRunsNothing(t *testing.T) {
	gcm := locktest.Succeeds(cipher.NewGCMWithRandomNonce(locktest.Succeeds(aes.NewCipher(sum("\x06secret\x01k\x00\x06cookie")))(t)))(t)
	for _, record := range [][]byte{
		{}, {1}, gcm.Seal([]byte{2}, nil, []byte("\x00\x03201"), nil),
		gcm.Seal([]byte{1}, nil, []byte("\x00\x09201"), nil), gcm.Seal([]byte{1}, nil, []byte("\x00\x02ok"), nil),
	} {
		var log locktest.Log
		locker, key := memory(t), fmt.Sprintf("distlock.idempotency:%x", sum("\x04name\x01k\x00"))
		keptUnder(t, locker, key, record)
		if serveWith(t, idempotency.Middleware(locker, logged(&log)), nil).refuses(call{}, 500, "could not be read"); !log.Has(key) {
			t.Error("the log does not say what to remove")
		}
	}
}

func TestKeysAreApartFromTheUsersOwn(t *testing.T) {
	locker := memory(t)
	s := serveWith(t, idempotency.Middleware(locker), func(w http.ResponseWriter, r *http.Request) {
		key := r.Header.Get("Idempotency-Key")
		locktest.Cycle(t, locker, key)
		_, _ = w.Write(keptUnder(t, locker, key, []byte("own")))
	})
	s.answers(call{}, 200, "own")
	s.answers(call{}, 200, "own")
	if got := keptUnder(t, locker, "k", nil); string(got) != "own" {
		t.Errorf("got %q", got)
	}
}
