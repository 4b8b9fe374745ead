package format

import (
	"net/url"
	"strings"
)

// Escape percent-encodes every byte except ASCII letters, digits and "-_:.@=+,",
// and a leading dot too. Different names give different segments.
func Escape(name string) string {
	const hex = "0123456789ABCDEF"
	var segment strings.Builder
	segment.Grow(len(name))
	for i := range len(name) {
		b := name[i]
		switch {
		case 'a' <= b && b <= 'z', 'A' <= b && b <= 'Z', '0' <= b && b <= '9',
			strings.IndexByte("-_:@=+,", b) >= 0, b == '.' && i > 0:
			segment.WriteByte(b)
		default:
			segment.Write([]byte{'%', hex[b>>4], hex[b&15]})
		}
	}
	return segment.String()
}

// Unescape undoes [Escape]. It reports false for text that Escape never returns.
func Unescape(segment string) (string, bool) {
	name, err := url.PathUnescape(segment)
	return name, err == nil && name != "" && Escape(name) == segment
}
