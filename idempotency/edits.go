package idempotency

import (
	"maps"
	"net/http"
	"slices"
	"strings"
)

// edits are what a handler did to a header: "NAME\nVALUE" adds a value, and
// "NAME" removes all. What outer middleware had set, such as a request id or a
// session cookie, is not among them, so a replay has its own. They are a stored format.
type edits []string

func editsBetween(before, after http.Header) (made edits) {
	for _, name := range slices.Sorted(maps.Keys(before)) {
		if _, kept := after[name]; !kept {
			made = append(made, name)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(after)) {
		old, existed := before[name]
		values := after[name]
		if len(values) >= len(old) && slices.Equal(values[:len(old)], old) && (existed || len(values) > 0) {
			values = values[len(old):]
		} else {
			made = append(made, name)
		}
		for _, value := range values {
			made = append(made, name+"\n"+value)
		}
	}
	return made
}

func (e edits) applyTo(header http.Header) {
	for _, edit := range e {
		if name, value, adds := strings.Cut(edit, "\n"); adds {
			header[name] = append(slices.Clip(header[name]), value)
		} else {
			header[name] = nil // which also keeps the server from adding its own
		}
	}
}
