// Package turn has the one rule that says which claims in a queue hold, and the
// tags by which stores keep their modes. The tags are a stored format.
package turn

import (
	"strconv"
	"strings"

	"github.com/distlock/distlock/driver"
)

// Tag is "x" for an exclusive claim, "s" for a reader, and "s3" for one of three permits.
func Tag(mode driver.Mode) string {
	switch {
	case mode.Permits > 0:
		return "s" + strconv.Itoa(mode.Permits)
	case mode.Shared:
		return "s"
	}
	return "x"
}

// ParseTag treats an unknown tag as exclusive, which is always safe.
func ParseTag(tag string) driver.Mode {
	permits, err := strconv.ParseUint(strings.TrimPrefix(tag, "s"), 10, 31)
	if tag == "s" || strings.HasPrefix(tag, "s") && err == nil {
		return driver.Mode{Shared: true, Permits: int(permits)}
	}
	return driver.Mode{}
}

// Blockers returns the claims that a claim must watch, out of those ahead of it in the
// queue. It cannot hold until one of them has left. The set is as small as it can be, so
// that a release wakes few waiters, and it is empty if the claim holds.
func Blockers[T any](own driver.Mode, ahead []T, modeOf func(T) driver.Mode) []T {
	for i := len(ahead) - 1; i >= 0; i-- {
		if !Shares(own, modeOf(ahead[i])) {
			return ahead[i : i+1]
		}
	}
	if !Follows(own, own, len(ahead)) {
		return ahead[len(ahead)-own.Permits:]
	}
	// A permit with a lower number may still be waiting, and nobody overtakes it.
	for i := len(ahead) - 1; i > 0; i-- {
		if mode := modeOf(ahead[i]); !Follows(mode, mode, i) {
			return ahead[i-mode.Permits : i+1]
		}
	}
	return nil
}

// Follows reports whether a claim holds when that many claims are ahead of it, all of which
// hold, and the first has the mode first. Each permit is judged by its own number.
func Follows(first, own driver.Mode, holders int) bool {
	return holders == 0 || Shares(first, own) && (own.Permits == 0 || holders < own.Permits)
}

// Shares reports whether both are readers, or both are permits.
func Shares(a, b driver.Mode) bool {
	return a.Shared && b.Shared && (a.Permits > 0) == (b.Permits > 0)
}

// MarkHolders sets Held in a queue that is in order.
func MarkHolders(queue []driver.Claimant) {
	for i := 0; i < len(queue) && Follows(queue[0].Mode, queue[i].Mode, i); i++ {
		queue[i].Held = true
	}
}
