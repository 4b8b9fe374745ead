package mysqllock

import (
	"context"
	"fmt"
)

// drawSequence returns the statement that makes a new number the LAST_INSERT_ID, if the condition holds. In case the server
// has lost commits or the table, the number is at least the server's time, and above every number that this Locker has drawn.
func (s *store) drawSequence(condition string) string {
	return fmt.Sprintf(`INSERT INTO distlock_sequence SELECT 1, LAST_INSERT_ID(GREATEST(%s, %d)) FROM DUAL WHERE %s
		ON DUPLICATE KEY UPDATE latest = LAST_INSERT_ID(GREATEST(latest + 1, VALUES(latest))); `,
		serverMicros, s.recordSequence(0)+1, condition)
}

// recordSequence returns the highest sequence so far.
func (s *store) recordSequence(drawn int64) int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sequence = max(s.sequence, drawn)
	return s.sequence
}

// Raise moves the counter, which serves every name and prefix, up to above. Its result allows for lost commits as a draw does.
func (s *store) Raise(ctx context.Context, above int64) (highest int64, err error) {
	script := fmt.Sprintf(`SELECT GREATEST(COALESCE(MAX(latest), 0), %s, %d) FROM distlock_sequence`, serverMicros, s.recordSequence(0))
	if above > 0 {
		// InnoDB shows a commit before it is on disk, and does not flush for a statement that changes
		// nothing. So the first row overshoots by one, and the second takes that back.
		script = fmt.Sprintf(`INSERT INTO distlock_sequence VALUES (1, %d), (1, 0)
			ON DUPLICATE KEY UPDATE latest = IF(VALUES(latest) > 0, GREATEST(latest + 1, VALUES(latest)), latest - 1); `, above+1) + script
	}
	if err := s.withTables(ctx, func() error { return s.query(ctx, script, nil, &highest) }); err != nil {
		return 0, err
	}
	s.recordSequence(above)
	return highest, nil
}
