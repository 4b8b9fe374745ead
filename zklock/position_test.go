package zklock

import (
	"strconv"
	"strings"
	"testing"
)

// Other libraries choose the names of a claim's siblings.
func FuzzPosition(f *testing.F) {
	const own = "_c_id-lock-0000000005"
	for _, sibling := range []string{"", "x", "lock-0000000004", "a__lock__0000000006", "lock--000000001", "0000000005", "99999999999"} {
		f.Add(sibling)
	}
	f.Fuzz(func(t *testing.T, sibling string) {
		number, err := strconv.ParseUint(sibling[max(len(sibling)-10, 0):], 10, 64)
		want := ""
		if err == nil && len(sibling) >= 10 && number <= 5 && sibling != own {
			want = sibling
		}
		if present, ahead := position([]string{sibling, own}, own); !present || strings.Join(ahead, "/") != want {
			t.Errorf("beside %q: present %t, behind %q", sibling, present, ahead)
		}
	})
}
