package mysqllock

import (
	_ "embed"
	"fmt"
)

//go:embed sql/schema.sql
var schemaSQL string

const grantSQL = `GRANT SELECT, INSERT, UPDATE ON distlock_sequence TO the_user;
GRANT SELECT, INSERT, UPDATE ON distlock_rows TO the_user;
GRANT SELECT, INSERT, UPDATE, DELETE ON distlock_leases TO the_user;
GRANT SELECT, INSERT, UPDATE, DELETE ON distlock_results TO the_user;`

const (
	readTables = `SELECT 1 FROM distlock_sequence, distlock_rows, distlock_leases, distlock_results LIMIT 0`
	// serverMicros is the server's clock in Unix microseconds, in any time zone.
	serverMicros = `TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))`

	// isPrimary is false on an old primary, which may keep its connections after a switchover.
	isPrimary = `CAST(@@read_only AS CHAR) IN ('0', 'OFF') AND NOT @@innodb_read_only`
	// requirePrimary ends a script on an old primary, which would otherwise answer
	// reads and accept an administrator's writes. Plain SQL has no conditional way
	// to raise an error, so this gives a variable a value that it cannot have.
	requirePrimary = `SET ` + onlyOnPrimary + `; `
	onlyOnPrimary  = `unique_checks = IF(` + isPrimary + `, 1, 2)`
)

// literal returns SQL that means the same bytes in every character set and SQL mode.
func literal[T string | []byte](value T) string { return fmt.Sprintf("X'%x'", value) }

// asOneStatement spares the packet that would answer each statement of a script. Only MariaDB can do that.
func (s *store) asOneStatement(script string) string {
	if s.preflight.variables().isMariaDB() {
		return `BEGIN NOT ATOMIC ` + script + `; END`
	}
	return script
}
