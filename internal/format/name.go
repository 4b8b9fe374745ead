package format

import (
	"fmt"

	"github.com/distlock/distlock/driver"
)

const maxBytes = 1024

// CheckName accepts any 1 to 1,024 bytes.
func CheckName(name string) error {
	if len(name) == 0 || len(name) > maxBytes {
		return fmt.Errorf("%w: it has %d bytes, and must have 1 to %d", driver.ErrInvalidName, len(name), maxBytes)
	}
	return nil
}
