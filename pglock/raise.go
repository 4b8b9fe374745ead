package pglock

import (
	"context"
	_ "embed"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
)

//go:embed sql/raise.sql
var raiseSQL string

// Raise moves the sequence, which serves every name and prefix, up to above.
func (s *store) Raise(ctx context.Context, above int64) (highest int64, err error) {
	err = s.use(ctx, true, func(conn *pgx.Conn) (err error) {
		highest, err = s.raiseOn(ctx, conn, above)
		return err
	})
	return highest, err
}

// raiseOn returns once the ceiling is at least above too, because only the ceiling is on disk.
func (s *store) raiseOn(ctx context.Context, conn *pgx.Conn, above int64) (int64, error) {
	for {
		results, err := runExclusively(ctx, conn, strings.NewReplacer(
			"{above}", fmt.Sprint(above), "{highest}", fmt.Sprint(s.highest.Load()), "{live_ceiling}", liveCeiling(), "{draw_pair}", drawPair,
		).Replace(raiseSQL))
		if err != nil {
			return 0, err
		}
		row := results[len(results)-1].Rows[0]
		if number(row[0]) >= max(above, 1) {
			s.recordToken(above)
			return number(row[1]), nil
		}
		if _, err := s.reserveTokens(ctx, conn); err != nil {
			return 0, err
		}
	}
}
