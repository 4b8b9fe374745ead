package mysqllock

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"strconv"
	"strings"
	"time"

	"github.com/distlock/distlock/internal/leases"
	"github.com/distlock/distlock/internal/sqlstore"
)

// EditsWithCompanions is false, because a commit waits for the disk and perhaps for a replica.
func (*store) EditsWithCompanions() bool { return false }

// EditWhole sends one transaction. No statement can wait for less than a second, so each write
// follows a read that waits for nothing. It lists, by their places, the keys that are as expected.
func (s *store) EditWhole(ctx context.Context, edits *sqlstore.WholeEdits) (reply leases.Reply, _ error) {
	script := `SET ` + onlyOnPrimary + `, autocommit = 0, wait_timeout = 1,
		@deleted = '', @renewed = '', @present = '', @early = 0; `
	if len(edits.Deletes) > 0 {
		script += deleteWhole(edits.Deletes)
	}
	if len(edits.Renewals) > 0 {
		script += renewWhole(edits)
	}
	if len(edits.Creates) > 0 {
		script += createWhole(edits.Creates, edits.JoinUntil) + s.drawSequence(`ROW_COUNT() > 0`)
	}
	end := `SET autocommit = 1, ` + s.poolTimeout()
	script += end + `; SELECT @deleted, @renewed, @present, @early, LAST_INSERT_ID(), ` + serverMicros + `, `
	if len(edits.Creates) > 0 {
		script += s.evidence()
	} else {
		script += `'', 0`
	}
	script = s.asOneStatement(script)
	if len(script) >= s.preflight.variables().number("max_allowed_packet") {
		return reply, errors.ErrUnsupported
	}
	var (
		deleted, renewed, present string
		early                     bool
		sequence, micros          int64
	)
	committed, err := s.transact(ctx, script, `ROLLBACK; `+end,
		&deleted, &renewed, &present, &early, &sequence, &micros, &reply.Evidence.Marker, &reply.Evidence.Position)
	if !committed {
		return reply, err
	}
	reply.Now, reply.Evidence.Epoch = time.UnixMicro(micros), s.preflight.variables()["epoch"]
	for i, record := range edits.Deletes {
		if isListed(i, deleted) {
			reply.Records = append(reply.Records, record)
		}
	}
	for i, record := range edits.Renewals {
		if isListed(i, renewed) {
			reply.Records = append(reply.Records, record)
		}
	}
	for i, record := range edits.Creates {
		if early && !isListed(i, present) {
			s.recordSequence(sequence)
			reply.Records = append(reply.Records, leases.Record{Key: record.Key, Sequence: sequence})
		}
	}
	return reply, nil
}

func isListed(index int, places string) bool {
	return strings.Contains(","+places+",", ","+strconv.Itoa(index+1)+",")
}

// lockWhole returns a statement that locks the records which are as expected, and lists
// their places in a variable. It also returns the condition that selects those records.
func lockWhole(records []leases.Record, variable, also string) (statement, locked string) {
	var keys, values, chosen []string
	for i, r := range records {
		keys, values = append(keys, literal(r.Key)), append(values, literal(r.Value))
		chosen = append(chosen, fmt.Sprintf(`IF(FIND_IN_SET(%d, %s), %s, NULL)`, i+1, variable, keys[i]))
	}
	// A scan of the whole table, which looks cheaper if it is small, would lock other rows.
	return fmt.Sprintf(`SELECT COALESCE(GROUP_CONCAT(FIELD(lock_key, %[1]s)), '') INTO %[3]s
		FROM distlock_leases FORCE INDEX (PRIMARY) WHERE lock_key IN (%[1]s) AND value = ELT(FIELD(lock_key, %[1]s), %[2]s)
		%[4]s FOR UPDATE /*M!100600 SKIP LOCKED */ /*!80000 SKIP LOCKED */; `,
		strings.Join(keys, ","), strings.Join(values, ","), variable, also), `lock_key IN (` + strings.Join(chosen, ",") + `)`
}

func deleteWhole(records []leases.Record) string {
	lock, locked := lockWhole(records, "@deleted", "")
	return lock + `DELETE distlock_leases FROM distlock_leases FORCE INDEX (PRIMARY) WHERE ` + locked + `; `
}

func renewWhole(edits *sqlstore.WholeEdits) string {
	lock, locked := lockWhole(edits.Renewals, "@renewed", fmt.Sprintf(`AND %d > %s`, edits.JoinUntil, serverMicros))
	var cases strings.Builder
	for i, r := range edits.Renewals {
		cases.WriteString(` WHEN ` + literal(r.Key) + ` THEN ` + literal(edits.Renewed[i]))
	}
	return lock + fmt.Sprintf(`UPDATE distlock_leases FORCE INDEX (PRIMARY) SET version = %d, value = CASE lock_key%s END
		WHERE %s; `, 1+rand.Int64N(math.MaxInt64), &cases, locked)
}

func createWhole(records []leases.Record, joinUntil int64) string {
	var keys, rows []string
	for i, r := range records {
		keys = append(keys, literal(r.Key))
		rows = append(rows, fmt.Sprintf(`SELECT %s, %d, %s FROM DUAL WHERE @early AND NOT FIND_IN_SET(%d, @present)`,
			keys[i], 1+rand.Int64N(math.MaxInt64), literal(r.Value), i+1))
	}
	return fmt.Sprintf(`SELECT COALESCE(GROUP_CONCAT(FIELD(lock_key, %[1]s)), ''), %[2]d > %[3]s INTO @present, @early
		FROM distlock_leases FORCE INDEX (PRIMARY) WHERE lock_key IN (%[1]s);
		INSERT INTO distlock_leases %[4]s; `, strings.Join(keys, ","), joinUntil, serverMicros, strings.Join(rows, ` UNION ALL `))
}
