package idempotency_test

import (
	"cmp"
	"net/http"
	"strings"
	"testing"

	"github.com/distlock/distlock/internal/format"
)

func TestRequestThatIsSerialisedAgainIsTheSame(t *testing.T) {
	const json, form = "application/json", "application/x-www-form-urlencoded"
	deep := strings.Repeat("[", 9000) + strings.Repeat("]", 9000)
	for _, c := range []struct {
		mediaType, first string // without a media type, the texts are queries
		same, others     []string
	}{
		{json, `{"a":1,"b":2}`, []string{`{"b":2,"a":1}`, `{"a":1, "b":2}`, "{\n\t\"\\u0061\": 1,\n\t\"b\": 2\n}\n"},
			[]string{`{"a":2,"b":1}`, `{"a":"1","b":2}`, `{"a":1.0,"b":2}`, `{"A":1,"b":2}`, `["a",1,"b",2]`, `{"a":1,"b":2}{}`, `{"a":1,"b":2,"c":null}`}},
		{"application/merge-patch+json; charset=utf-8", `[{"x":"é/","y":[null,true]},[]]`, []string{`[{"y":[null, true],"x":"\u00e9\/"}, []]`},
			[]string{`[[],{"x":"é/","y":[null,true]}]`, `[{"x":"é/","y":[true,null]},[]]`, `[{"x":"é/","y":["null",true]},[]]`, `[{"x":"é/","y":[null,true]},{}]`}},
		{json, `[9007199254740993]`, []string{`[ 9007199254740993 ]`}, []string{`[9007199254740992]`}},
		{json, `[0.1]`, nil, []string{`[0.10000000000000000001]`}},
		{json, `{"a":1,"a":2,"b":0}`, []string{`{"b":0,"a":1,"a":2}`}, []string{`{"a":2,"a":1,"b":0}`, `{"a":2,"b":0}`}},
		{json, `{"a":1,"A":2}`, nil, []string{`{"A":2,"a":1}`}},
		{json, `["\ud800"]`, []string{`["\ud800"]`}, []string{`["\ud801"]`, "[\"\xff\"]"}},
		{json, deep, []string{deep + " "}, []string{"[" + deep + "]"}},
		{"text/plain", `{"a":1,"b":2}`, nil, []string{`{"b":2,"a":1}`}},
		{form, "a=1&b=x+y", []string{"b=x+y&a=1", "a=%31&b=x%20y"}, []string{"a=1&b=x%2By", "a=01&b=x+y", "a=1&b=x+y&c=%", "a=1&b=x+y&a=1"}},
		{form, "a=1&b=0&a=2", []string{"b=0&a=1&a=2"}, []string{"a=2&b=0&a=1", "a=2&b=0"}},
		{form, `{"a":"&x&y&"}`, nil, []string{`{"a":"&y&x&"}`}},
		{"", "a=1&b=0&a=2", []string{"b=0&a=1&a=2"}, []string{"a=2&b=0&a=1", "a=1&b=0&a=2&c=%"}},
	} {
		request := func(text string) call {
			if c.mediaType == "" {
				return call{path: "/orders?" + text}
			}
			return call{body: text, header: http.Header{"Content-Type": {c.mediaType}}}
		}
		t.Run(cmp.Or(c.mediaType, "query"), func(t *testing.T) {
			for size, repeat := range map[int]int{0: 200, format.LargeResult: 410} {
				s := serve(t, func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(make([]byte, size)) })
				s.ask(request(c.first))
				for _, text := range c.same {
					if got := s.ask(request(text)); got.status != repeat {
						t.Errorf("%.80s after %.80s: got %d, want %d", text, c.first, got.status, repeat)
					}
				}
				for _, text := range c.others {
					s.refuses(request(text), 422, "another method")
				}
				s.ran(1)
			}
		})
	}
}
