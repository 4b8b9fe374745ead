package zklock

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/turn"
)

// The names of nodes are a stored format. Those that start with "!" are the driver's own, because no escaped name does.

// digits is the length of the number that ZooKeeper appends to a sequential node.
const digits = 10

var sharedPattern = regexp.MustCompile(`^_c_[0-9a-f]{32}-(s\d*)\.`)

func modeOf(child string) driver.Mode {
	if parts := sharedPattern.FindStringSubmatch(child); parts != nil {
		return turn.ParseTag(parts[1])
	}
	return driver.Mode{}
}

func number(child string) string { return child[max(len(child)-digits, 0):] }

// inOrder sorts children by number. It keeps every child that ends in ten digits, so other libraries' nodes count too.
func inOrder(children []string) []string {
	children = slices.DeleteFunc(children, func(child string) bool {
		return len(child) < digits || strings.Trim(number(child), "0123456789") != ""
	})
	slices.SortFunc(children, func(a, b string) int { return cmp.Compare(number(a), number(b)) })
	return children
}

// position reports whether own is among siblings, and which of them are ahead of it, in order.
func position(siblings []string, own string) (present bool, ahead []string) {
	present = slices.Contains(siblings, own)
	return present, inOrder(slices.DeleteFunc(siblings, func(sibling string) bool { return sibling == own || number(sibling) > number(own) }))
}
