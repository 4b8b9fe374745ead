package pglock

import (
	"context"
	_ "embed"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
)

// drawPair spells "dist", "tokn". A raise locks it, because its setval would undo a nextval that came just before.
const drawPair = "1684632436, 1953459054"

var (
	//go:embed sql/reserve.sql
	reserveSQL string

	// tokenRange is how many numbers one reservation makes safe.
	tokenRange int64 = 1 << 32
)

// stampMask selects the bits of a ceiling that are its stamp.
func stampMask() int64 { return (tokenRange - 1) >> 12 }

// stamp is the SQL for a number that ties a ceiling to the transaction that wrote
// it, to this sequence, and to this run of the server. A restore changes one of them.
func stamp(transaction string) string {
	return `(` + transaction + `::text::bigint + 'distlock_tokens'::regclass::oid::bigint + ` + serverStart + `)`
}

// liveCeiling is the SQL for the ceiling, given a number just drawn. It is 0 if the sequence may have gone back.
func liveCeiling() string {
	return fmt.Sprintf(`coalesce((SELECT ceiling FROM distlock_live WHERE id = 1 AND (ceiling - %s) & %d = 0 AND ceiling - drawn <= %d), 0)`,
		stamp("xmin"), stampMask(), tokenRange)
}

// recordToken raises the highest number that this Locker has handed out.
func (s *store) recordToken(number int64) {
	for highest := s.highest.Load(); number > highest && !s.highest.CompareAndSwap(highest, number); {
		highest = s.highest.Load()
	}
}

// reserveTokens makes sure that the ceiling is well above the sequence, and returns the transaction that wrote it.
func (s *store) reserveTokens(ctx context.Context, conn *pgx.Conn) (writtenBy uint32, _ error) {
	for reserved := false; ; reserved = true {
		var ceiling, drawn int64
		highest := s.highest.Load()
		err := conn.QueryRow(ctx, `SELECT `+liveCeiling()+`, coalesce((SELECT xmin FROM distlock_live), '0'), drawn
			FROM nextval('distlock_tokens') AS drawn`).Scan(&ceiling, &writtenBy, &drawn)
		switch {
		case err != nil, drawn > highest && ceiling-drawn > tokenRange/2, reserved && ceiling > 0:
			return writtenBy, err
		case reserved: // a restore came in between
			return 0, errOutOfRange
		}
		script := strings.NewReplacer(
			"{range}", fmt.Sprint(tokenRange), "{highest}", fmt.Sprint(highest), "{live_ceiling}", liveCeiling(),
			"{new_stamp}", stamp("pg_current_xact_id()"), "{stamp_mask}", fmt.Sprint(stampMask()),
		).Replace(reserveSQL)
		if _, err := runExclusively(ctx, conn, script); err != nil {
			return 0, err
		}
	}
}
