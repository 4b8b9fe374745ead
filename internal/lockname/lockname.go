// Package lockname says what a name is.
package lockname

import (
	"fmt"

	"github.com/distlock/distlock/driver"
)

const maxBytes = 1024

// Check accepts any 1 to 1,024 bytes.
func Check(name string) error {
	if len(name) == 0 || len(name) > maxBytes {
		return fmt.Errorf("%w: it has %d bytes, and must have 1 to %d", driver.ErrInvalidName, len(name), maxBytes)
	}
	return nil
}
