package mysqllock

import (
	"context"
	"database/sql"
	"fmt"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/format"
	"github.com/distlock/distlock/internal/sqlstore"
)

// Load is called for every repeat of a key, so it checks for the primary in the same statement as the read.
func (s *store) Load(ctx context.Context, key string) (driver.Result, error) {
	statement := `SELECT ` + isPrimary + `, COALESCE(token, 0), value FROM (SELECT 1) AS one LEFT JOIN distlock_results
		ON prefix = ` + literal(s.config.Prefix) + ` AND name = ` + literal(key) + ` AND expires > ` + serverMicros
	kept := driver.Result{Key: key}
	err := s.withConn(ctx, func(conn *sql.Conn) error {
		var primary bool
		if err := conn.QueryRowContext(ctx, statement).Scan(&primary, &kept.Token, &kept.Value); err != nil || primary {
			return err
		}
		return errStaleConn
	})
	if err != nil || kept.Value == nil {
		return driver.Result{}, ignoreMissingTable(err)
	}
	return kept, nil
}

// Save relies on assignments being made from left to right. The first decides
// whose token the row has, and the others change the row only if that is this token.
func (s *store) Save(ctx context.Context, kept driver.Result) error {
	return s.write(ctx, fmt.Sprintf(`INSERT INTO distlock_results VALUES (%[1]s, %[2]d, %[3]s + %[4]d, %[5]s) ON DUPLICATE KEY UPDATE
		token = IF(token <= %[2]d OR expires <= %[3]s, %[2]d, token),
		value = IF(token = %[2]d, VALUES(value), value),
		expires = IF(token = %[2]d, VALUES(expires), expires)`,
		literal(s.config.Prefix)+", "+literal(kept.Key), kept.Token, serverMicros, format.Milliseconds(kept.Keep)*1000, literal(kept.Value)))
}

func (s *store) Delete(ctx context.Context, key string, token int64) error {
	return s.write(ctx, fmt.Sprintf(`DELETE FROM distlock_results WHERE prefix = %s AND name = %s AND token <= %d`,
		literal(s.config.Prefix), literal(key), token))
}

func (s *store) Sweep(ctx context.Context) (time.Duration, error) {
	for {
		var left sql.NullInt64
		if err := s.query(ctx, `SELECT MIN(expires) - `+serverMicros+` FROM distlock_results`, nil, &left); err != nil || !left.Valid {
			return 0, ignoreMissingTable(err)
		}
		if left.Int64 > 0 {
			return time.Duration(left.Int64) * time.Microsecond, nil
		}
		if err := s.exec(ctx, fmt.Sprintf(`DELETE FROM distlock_results WHERE expires <= %s ORDER BY expires LIMIT %d`, serverMicros, sqlstore.PageSize)); err != nil {
			return 0, err
		}
	}
}
