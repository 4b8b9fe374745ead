package pglock

import (
	"context"
	_ "embed"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
)

var (
	//go:embed schema.sql
	schemaSQL string
	//go:embed reserve.sql
	reserveSQL string

	// tokenRange is how many numbers one reservation makes safe.
	tokenRange int64 = 1 << 32
)

const grantSQL = `GRANT USAGE, UPDATE ON SEQUENCE distlock_tokens TO the_role;
GRANT SELECT, INSERT, UPDATE ON distlock_ceiling, distlock_live, distlock_rows TO the_role;
GRANT SELECT, INSERT, UPDATE, DELETE ON distlock_results, distlock_notes TO the_role;`

// oneAtATime runs a script in a transaction, while nobody else sets up the
// database. Its key is "dist", "lock": pairs never meet the keys of locks.
func oneAtATime(ctx context.Context, conn *pgx.Conn, script string) error {
	_, err := conn.PgConn().Exec(ctx, `BEGIN ISOLATION LEVEL READ COMMITTED;
		SET LOCAL lock_timeout = 0; SET LOCAL statement_timeout = '10s';
		SELECT pg_advisory_xact_lock(1684632436, 1819239275);`+script+`COMMIT`).ReadAll()
	return err
}

// reserveTokens returns the highest number that is safe to draw from the
// sequence, for as long as the server does not restart.
func reserveTokens(ctx context.Context, conn *pgx.Conn) (int64, error) {
	for reserved := false; ; reserved = true {
		var ceiling, drawn int64
		err := conn.QueryRow(ctx, `SELECT `+liveCeiling+`, nextval('distlock_tokens')`, pgx.QueryExecModeSimpleProtocol).Scan(&ceiling, &drawn)
		if err != nil || reserved || ceiling-drawn > tokenRange/2 {
			return ceiling, err
		}
		if err := oneAtATime(ctx, conn, strings.Replace(reserveSQL, ":range", strconv.FormatInt(tokenRange, 10), 1)); err != nil {
			return 0, err
		}
	}
}
