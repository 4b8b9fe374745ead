package mysqllock

import (
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/result"
)

// The named locks that only show that something is alive. They are a stored format.
const (
	sessionMarker = "distlock-session-" // and the connection's id
	claimMarker   = "distlock-claim-"   // and random text
)

// key returns, as SQL, the name of the server's lock. It is a stored format.
func (s *store) key(name string, once bool) (string, error) {
	switch {
	case once:
		return s.digest("once", name), nil
	case s.config.Prefix != "":
		return s.digest("lock", name), nil
	case !utf8.ValidString(name), utf8.RuneCountInString(name) > 64, strings.ContainsFunc(name, func(r rune) bool { return r == 0 || r > 0xFFFF }):
		return "", fmt.Errorf("%w: with an empty prefix, a name goes to GET_LOCK as it is: give at most 64 characters of UTF-8, none of them NUL or beyond U+FFFF", driver.ErrInvalidName)
	}
	return "_utf8mb4 " + literal(name), nil
}

// digest includes the database, because named locks are server-wide and tokens are not.
func (s *store) digest(kind, name string) string {
	return "'" + result.Digest(strings.Join([]string{kind, s.database, s.config.Prefix, name}, "\x00")) + "'"
}

// literal means the same bytes in every character set and SQL mode.
func literal[T string | []byte](value T) string { return fmt.Sprintf("X'%x'", value) }
