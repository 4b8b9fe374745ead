package idempotency_test

import (
	"crypto/tls"
	"crypto/x509"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/distlock/distlock/idempotency"
	"github.com/distlock/distlock/internal/format"
)

// A variation makes a request differ by a value.
type variation func(r *http.Request, value string)

func inHeader(name, before, after string) variation {
	return func(r *http.Request, value string) { r.Header.Set(name, before+value+after) }
}

func inHeaders(names ...string) map[string]variation {
	variations := map[string]variation{}
	for _, name := range names {
		variations[name] = inHeader(name, "", "")
	}
	return variations
}

// statuses sends one key with the values 1, 2 and 1 to a handler that answers with that many bytes.
func statuses(t *testing.T, vary variation, size int) (got [3]int) {
	runs := 0
	handler := idempotency.Middleware(memory(t))(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		runs++
		_, _ = w.Write(make([]byte, size))
	}))
	for i, value := range []string{"1", "2", "1"} {
		r, w := call{}.request(t.Context(), "http://shop.test"), httptest.NewRecorder()
		r.Header.Set("Authorization", "Basic of the gateway")
		vary(r, value)
		handler.ServeHTTP(w, r)
		got[i] = w.Code
	}
	if runs != 1 {
		t.Errorf("the handler ran %d times", runs)
	}
	return got
}

func TestAnotherCallerDoesNotGetTheResponse(t *testing.T) {
	variations := inHeaders("X-API-Key", "Api-Key", "X-Auth-Token", "X-Tenant-ID", "X-Forwarded-User", "X-Forwarded-Email", "Remote-User",
		"X-Auth-Request-User", "X-UserId", "X-Uid", "Proxy-Authorization", "Private-Token", "X-Amz-Security-Token", "X-Org-ID", "Stripe-Account",
		"X-Client-ID", "X-Session-ID", "X-SSL-Client-S-DN", "Client-Cert", "X-Amzn-Oidc-Identity", "X-Consumer-ID", "X-Validated-User")
	variations["the host name"] = func(r *http.Request, value string) { r.Host = "tenant" + value + ".test" }
	variations["X-Forwarded-Host"] = inHeader("X-Forwarded-Host", "tenant", ".test")
	variations["Forwarded"] = inHeader("Forwarded", `for=192.0.2.1;host="tenant`, `.test"`)
	variations["a session beside Authorization"] = inHeader("Cookie", "theme=dark; PHPSESSID=", "")
	variations["a forwarded certificate"] = inHeader("X-Forwarded-Client-Cert", "Hash=", `;Subject="CN=a"`)
	variations["a service in a mesh"] = inHeader("X-Forwarded-Client-Cert", `Hash=1;Subject="";URI=spiffe://mesh/`, "")
	variations["the client certificate"] = func(r *http.Request, value string) {
		r.TLS = &tls.ConnectionState{PeerCertificates: []*x509.Certificate{{Raw: []byte(value)}}}
	}
	for name, vary := range variations {
		for size, repeat := range map[int]int{1: 200, format.LargeResult: 410} {
			if got, want := statuses(t, vary, size), [3]int{200, 422, repeat}; got != want {
				t.Errorf("%s: got %v, want %v", name, got, want)
			}
		}
	}
}

func TestWhatChangesBetweenAttemptsDoesNotCount(t *testing.T) {
	variations := inHeaders("Traceparent", "Tracestate", "Baggage", "X-B3-SpanId", "X-Amzn-Trace-Id", "X-Request-ID", "X-Correlation-ID", "X-Request-UUID",
		"User-Agent", "X-Amz-User-Agent", "X-Forwarded-For", "X-Real-IP", "Date", "X-Amz-Date", "X-Retry-Count", "X-Envoy-Attempt-Count",
		"X-CSRF-Token", "X-Auth-Nonce", "X-Auth-Timestamp", "X-Ms-Client-Request-Id", "X-Idempotency-Key", "Sec-Fetch-User", "Cf-Ray", "Via")
	variations["the port"] = func(r *http.Request, value string) { r.Host = "shop.test:800" + value }
	variations["a replica's address"] = func(r *http.Request, value string) { r.Host = "[::" + value + "]:80" }
	variations["the host name's spelling"] = func(r *http.Request, value string) { r.Host = map[string]string{"1": "a.test", "2": "A.test."}[value] }
	variations["the client's address"] = inHeader("Forwarded", "for=192.0.2.", ";host=shop.test")
	variations["another cookie"] = inHeader("Cookie", "sid=a; _ga=", "")
	variations["a replica in a mesh"] = inHeader("X-Forwarded-Client-Cert", "Hash=", `;Subject="";URI=spiffe://mesh/a`)
	for name, vary := range variations {
		if got := statuses(t, vary, 1); got != [3]int{200, 200, 200} {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
