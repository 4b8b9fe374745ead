package pglock

import (
	"testing"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/driver"
)

// SetTokenRange makes reservations small. No Locker may be open around the test.
func SetTokenRange(t *testing.T, size int64) {
	usual := tokenRange
	tokenRange = size
	t.Cleanup(func() { tokenRange = usual })
}

// AdmitScript is what locker sends to wait for the only permit of name.
func AdmitScript(locker *distlock.Locker, name string) string {
	s := locker.Driver().(*store)
	c := claim{store: s, key: s.hashedKey(name, 0), mode: driver.Mode{Shared: true, Permits: 1}}
	return c.admit(true)[0].sql
}
