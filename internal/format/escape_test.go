package format_test

import (
	"math/rand/v2"
	"net/url"
	"regexp"
	"testing"

	"github.com/distlock/distlock/internal/format"
)

var safe = regexp.MustCompile(`^[A-Za-z0-9%_:@=+,-][A-Za-z0-9%_:@=+,.-]*$`)

// A segment that decodes to its name can be no other name's.
func FuzzSegmentIsSafeAndDecodes(f *testing.F) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 500 {
		const alphabet = "%./2EFa!\x00\xff"
		name := make([]byte, 1+random.IntN(8))
		for i := range name {
			name[i] = alphabet[random.IntN(len(alphabet))]
		}
		f.Add(string(name))
	}
	f.Fuzz(func(t *testing.T, name string) {
		segment := format.Escape(name)
		if decoded, err := url.PathUnescape(segment); err != nil || decoded != name || name != "" && !safe.MatchString(segment) {
			t.Errorf("%q became %q", name, segment)
		}
	})
}
