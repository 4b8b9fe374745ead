package idempotency

import (
	"bytes"
	"encoding/json"
	"fmt"
	"mime"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"unicode/utf8"
)

// contentFingerprint identifies a request however its query, and its JSON or form, were serialised.
// It returns "" if the request has none of them. It is a stored format.
func contentFingerprint(r *http.Request, body, upload []byte) string {
	path, query, _ := strings.Cut(requestTarget(r), "?")
	kind, content := "bytes", string(body)
	switch mediaType, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type")); {
	case upload != nil:
		content = string(upload)
	case json.Valid(body): // curl -d labels JSON as a form, which must not be cut at each &
		if mediaType == "application/json" || strings.HasSuffix(mediaType, "+json") {
			decoder := json.NewDecoder(bytes.NewReader(body))
			decoder.UseNumber()
			if value, exact := canonicalJSON(decoder); exact {
				kind, content = "json", value
			}
		}
	case mediaType == "application/x-www-form-urlencoded":
		kind, content = "form", canonicalForm(content)
	}
	if kind == "bytes" && query == "" {
		return ""
	}
	return shortDigest(r.Method, path, canonicalForm(query), kind, content, r.PostForm.Encode())
}

// canonicalForm sorts the fields by name, and keeps the order of a repeated field's values.
func canonicalForm(form string) string {
	if values, err := url.ParseQuery(form); err == nil {
		return values.Encode()
	}
	return form
}

// canonicalJSON reads one value of valid JSON. Numbers keep their spelling, so that no
// two are rounded to one. exact is false if a string did not survive decoding.
func canonicalJSON(decoder *json.Decoder) (value string, exact bool) {
	token, err := decoder.Token()
	switch token := token.(type) {
	case json.Delim:
		return canonicalMembers(decoder, token)
	case json.Number:
		return string(token), true
	case nil:
		return "null", err == nil
	case string:
		return `"` + token, !strings.ContainsRune(token, utf8.RuneError)
	}
	return fmt.Sprint(token), true
}

// canonicalMembers reads the rest of an array or object. It returns a digest, so that deep nesting copies nothing twice.
func canonicalMembers(decoder *json.Decoder, opening json.Delim) (value string, exact bool) {
	type member struct{ order, name, value string }
	var (
		members []member
		list    []byte
	)
	for decoder.More() {
		first, exact := canonicalJSON(decoder)
		if exact && opening == '{' {
			value, exact = canonicalJSON(decoder)
			members = append(members, member{strings.ToLower(strings.ToUpper(first)), first, value})
		} else {
			list = appendFields(list, first)
		}
		if !exact {
			return "", false
		}
	}
	// Of two members whose names differ at most in case, encoding/json takes the last. So they keep their order.
	slices.SortStableFunc(members, func(a, b member) int { return strings.Compare(a.order, b.order) })
	for _, m := range members {
		list = appendFields(list, m.name, m.value)
	}
	_, err := decoder.Token()
	return opening.String() + string(digest(string(list))), err == nil
}
