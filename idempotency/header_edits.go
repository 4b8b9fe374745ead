package idempotency

import (
	"maps"
	"net/http"
	"slices"
	"strings"
)

// headerEdits lists a handler's changes to a header: "NAME\nVALUE" adds a value, and "NAME"
// removes all values. Headers that outer middleware set, such as a request id or a session
// cookie, are not included, so a replay gets fresh ones. This is a stored format.
type headerEdits []string

func editsBetween(before, after http.Header) (made headerEdits) {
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

func (e headerEdits) applyTo(header http.Header) {
	for _, edit := range e {
		if name, value, adds := strings.Cut(edit, "\n"); adds {
			header[name] = append(slices.Clip(header[name]), value)
		} else {
			header[name] = nil // nil also stops the server from adding a default
		}
	}
}

func (e headerEdits) adds(name string) bool {
	return slices.ContainsFunc(e, func(edit string) bool {
		edited, _, adds := strings.Cut(edit, "\n")
		return adds && strings.EqualFold(edited, name)
	})
}

// announceIn tells the server of the trailers that the handler did not declare.
// It would otherwise send a short body with a Content-Length, and drop them.
func (e headerEdits) announceIn(header http.Header) {
	for _, edit := range e {
		if name, _, _ := strings.Cut(edit, "\n"); strings.HasPrefix(name, http.TrailerPrefix) && header[name] == nil {
			header[name] = nil
		}
	}
}
