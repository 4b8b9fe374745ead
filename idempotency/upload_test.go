package idempotency_test

import (
	"crypto/aes"
	"crypto/cipher"
	"fmt"
	"net/http"
	"runtime"
	"strings"
	"testing"

	"github.com/distlock/distlock/idempotency"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/testkit/locktest"
)

const form = "--BOUNDARY\r\nContent-Disposition: form-data; name=title\r\n\r\nMarch\r\n" +
	"--BOUNDARY\r\nContent-Disposition: form-data; name=scan; filename=a.csv\r\nContent-Type: text/csv\r\n\r\n1,2\r\n" +
	"--BOUNDARY\r\nContent-Disposition: form-data; name=scan; filename=b.csv\r\n\r\n3,4\r\n--BOUNDARY--\r\n"

// upload sends form with that boundary, after replacing each old text by its new one.
func upload(boundary string, oldNew ...string) call {
	c := with("Content-Type", "multipart/form-data; boundary="+boundary)
	c.body = strings.NewReplacer(append(oldNew, "BOUNDARY", boundary)...).Replace(form)
	return c
}

var earlierParsers = map[string]func(http.ResponseWriter, *http.Request){
	"none":                 func(http.ResponseWriter, *http.Request) {},
	"ParseForm":            func(_ http.ResponseWriter, r *http.Request) { _ = r.ParseForm() },
	"ParseMultipartForm":   func(_ http.ResponseWriter, r *http.Request) { _ = r.ParseMultipartForm(1 << 20) },
	"the same, with files": func(_ http.ResponseWriter, r *http.Request) { _ = r.ParseMultipartForm(0) },
}

func TestUploadIsComparedByItsParts(t *testing.T) {
	for name, parse := range earlierParsers {
		t.Run(name, func(t *testing.T) {
			s := serveWith(t, before(parse, idempotency.Middleware(memory(t))), func(w http.ResponseWriter, r *http.Request) {
				var content string
				if file, _, err := r.FormFile("scan"); err == nil {
					_, _ = fmt.Fscan(file, &content)
					_ = file.Close()
				}
				w.Header().Set("Location", "/scans/1")
				fmt.Fprint(w, r.FormValue("title"), " ", content)
			})
			for _, boundary := range []string{"first", "first", "a-longer-one"} {
				if got := s.answers(upload(boundary), 200, "March 1,2"); got.header.Get("Location") != "/scans/1" {
					t.Errorf("got %v", got.header)
				}
			}
			elsewhere := upload("first")
			elsewhere.path = "/refunds"
			s.refuses(elsewhere, 422, "another method")
			s.refuses(call{}, 422, "another method")
			for _, change := range [][]string{
				{"1,2", "1,3"}, {"3,4", "3,4 "}, {"1,2", "3,4", "3,4", "1,2"}, {"a.csv", "c.csv"}, {"=scan", "=photo"}, {"text/csv", "text/html"}, {"March", "April"},
			} {
				s.refuses(upload("first", change...), 422, "another method")
				s.refuses(upload("second", change...), 422, "another method")
			}
			s.ran(1)
		})
	}
}

func TestInvalidUploadIsComparedByItsBytes(t *testing.T) {
	for _, damage := range [][]string{{"\r\n--BOUNDARY--\r\n", ""}, {"BOUNDARY", "another"}} {
		s := serve(t, func(http.ResponseWriter, *http.Request) {})
		s.answers(upload("B", damage...), 200, "")
		s.answers(upload("B", damage...), 200, "")
		s.refuses(upload("B", append(damage, "3,4", "3,5")...), 422, "another method")
		s.ran(1)
	}
}

func TestUploadWhoseResponseWasTooLarge(t *testing.T) {
	for _, parse := range earlierParsers {
		s := serveWith(t, before(parse, idempotency.Middleware(memory(t))), func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(make([]byte, format.LargeResult)) })
		s.ask(upload("first"))
		s.refuses(upload("second"), 410, "status 200")
		s.refuses(upload("first", "1,2", "1,3"), 422, "another method")
	}
}

// A release that knows nothing of uploads reads and writes the first fingerprint, and insists on five fields.
func TestStoredFormatOfAnUpload(t *testing.T) {
	const header = "Content-Disposition=form-data%3B+name%3Df%3B+filename%3Df"
	request := with("Content-Type", "multipart/form-data; boundary=B")
	request.body = "--B\r\nContent-Disposition: form-data; name=f; filename=f\r\n\r\ndata\r\n--B--\r\n"
	key, part := fmt.Sprintf("distlock.idempotency:%x", sum("\x04name\x01k\x00")), string(sum(list(header)+"data"))
	gcm := locktest.Succeeds(cipher.NewGCMWithRandomNonce(locktest.Succeeds(aes.NewCipher(sum("\x06secret\x01k\x00\x06cookie")))(t)))(t)
	for parser, format := range map[string]struct{ body, parts, files string }{"none": {request.body, part, ""}, "ParseMultipartForm": {"", "", part}} {
		exact := string(sum(list("POST", "/orders", format.body, "")))
		edit := fmt.Sprintf(":upload:%x", sum(list("POST", "/orders", list("multipart", "multipart/form-data", format.parts, "", "", format.files), "")))

		written := memory(t)
		serveWith(t, before(earlierParsers[parser], idempotency.Middleware(written)), func(http.ResponseWriter, *http.Request) {}).ask(request)
		plain, err := gcm.Open(nil, nil, keptUnder(t, written, key, []byte{0})[1:], nil)
		if want := list(exact, "200", list(edit, ":caller:"+short("")), "", ""); err != nil || string(plain) != want {
			t.Errorf("%s: %v:\n got %q\nwant %q", parser, err, plain, want)
		}

		read := memory(t)
		keptUnder(t, read, key, gcm.Seal([]byte{1}, nil, []byte(list(exact, "201", "", "", "earlier")), nil))
		serveWith(t, before(earlierParsers[parser], idempotency.Middleware(read)), nil).answers(request, 201, "earlier")
	}
}

func TestUploadOfEmptyPartsCostsInProportionToItsSize(t *testing.T) {
	const part = "--B\r\n\r\n\r\n"
	c := with("Content-Type", "multipart/form-data; boundary=B")
	c.body = strings.Repeat(part, 1<<17/len(part)) + "--B--\r\n"
	s := serve(t, func(http.ResponseWriter, *http.Request) {})
	var began, ended runtime.MemStats
	runtime.ReadMemStats(&began)
	s.answers(c, 200, "")
	runtime.ReadMemStats(&ended)
	if factor := (ended.TotalAlloc - began.TotalAlloc) / uint64(len(c.body)); factor > 1000 { // a buffer for each part makes it 3,600
		t.Errorf("%d bytes were allocated for each byte of the body", factor)
	}
}
