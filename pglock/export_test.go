package pglock

import (
	"testing"
)

// SetTokenRange makes reservations small. No Locker may be open around the test.
func SetTokenRange(t *testing.T, size int64) {
	usual := tokenRange
	tokenRange = size
	t.Cleanup(func() { tokenRange = usual })
}
