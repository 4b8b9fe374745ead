package zklock

import "testing"

// SetLastNumber brings the end of a parent's numbers within reach. No Locker may be open around the test.
func SetLastNumber(t *testing.T, number int64) {
	usual := lastNumber
	lastNumber = number
	t.Cleanup(func() { lastNumber = usual })
}
