package format

import (
	"crypto/rand"
	"encoding/hex"
)

// NewClaimID returns 32 random lower-case hex digits.
func NewClaimID() string {
	var id [16]byte
	_, _ = rand.Read(id[:]) // never fails
	return hex.EncodeToString(id[:])
}
