package lockurl

import "regexp"

// arrowPattern matches an arrow that has a space beside it or a scheme after it. Any other may be part of a password or a path.
var arrowPattern = regexp.MustCompile(`\s+(?:->|→)\s*|(?:->|→)\s+|(?:->|→)([A-Za-z][A-Za-z0-9+.-]*://)`)

// SplitMove returns the two sides of "OLD -> NEW", or an ordinary URL alone.
func SplitMove(raw string) (sides []string) {
	for {
		arrow := arrowPattern.FindStringSubmatchIndex(raw)
		if arrow == nil {
			return append(sides, raw)
		}
		next := arrow[1]
		if arrow[2] >= 0 {
			next = arrow[2]
		}
		sides, raw = append(sides, raw[:arrow[0]]), raw[next:]
	}
}
