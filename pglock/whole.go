package pglock

import (
	"bytes"
	"context"
	_ "embed"
	"encoding/hex"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/leases"
	"github.com/distlock/distlock/internal/sqlstore"
)

//go:embed sql/whole.sql
var wholeSQL string

// A checkedCeiling is the ceiling of the tokens that a connection has checked.
type checkedCeiling struct {
	server serverInfo
	writer uint32 // the transaction that wrote it
}

// EditsWithCompanions needs commits that do not wait, and prepared statements, which a pooler would lose.
func (s *store) EditsWithCompanions() bool {
	checked := s.ceiling.Load()
	return !s.commitsDurably() && !s.sessionPooler && checked != nil && !s.hasLeft(checked.server)
}

// EditWhole sends one message, so a client that is frozen or cut off leaves no row locked.
func (s *store) EditWhole(ctx context.Context, edits *sqlstore.WholeEdits) (reply leases.Reply, err error) {
	if len(edits.Renewals) > 0 {
		return reply, errors.ErrUnsupported // the procedure is quick enough
	}
	if len(edits.Creates) > 0 && (s.multiplexed.Load() != 0 || s.ceiling.Load() == nil) {
		return reply, errors.ErrUnsupported // only Edit checks that the multiplexed connection stands after the commit
	}
	allowed := timeLeft(ctx)
	err = s.use(ctx, true, func(conn *pgx.Conn) error {
		if serverOf(conn).pooled || timeLeft(ctx) < allowed/2 { // for the time, see Edit
			return errors.ErrUnsupported
		}
		lowest := s.highest.Load() + 1
		settings := fmt.Sprintf(`SET LOCAL lock_timeout = %d; SET LOCAL synchronous_commit = %t;`,
			leases.LockWait(s.config.TTL).Milliseconds(), edits.Durable && s.commitsDurably())
		results, err := conn.PgConn().Exec(ctx, s.wholeScript(settings, edits, serverOf(conn))).ReadAll()
		if err == nil {
			reply, _, err = s.readWhole(results, edits, lowest)
		} else if slices.Contains([]string{lockTimedOut, deadlockDetected, outOfMemory}, sqlState(err)) {
			return nil
		}
		return err
	})
	return reply, err
}

// wholeScript puts the edits after the statements in before, with the deletes first.
// A create waits only for other creates, in the order of the keys, so none can deadlock.
func (s *store) wholeScript(before string, edits *sqlstore.WholeEdits, server serverInfo) string {
	const usualRecord = 512 // in hex
	var script strings.Builder
	script.Grow(len(before) + usualRecord*(1+len(edits.Deletes)+len(edits.Creates)))
	script.WriteString(before)
	if len(edits.Deletes) > 0 {
		script.WriteString(`EXECUTE distlock_delete (`)
		writeKeysAndValues(&script, edits.Deletes)
		script.WriteString(`);`)
	}
	if len(edits.Creates) == 0 {
		return script.String()
	}
	var (
		probes []string
		writer uint32
	)
	for _, r := range edits.Creates {
		if s.Leases {
			probes = append(probes, fmt.Sprint(s.probeKey(r.Key)))
		}
	}
	if checked := s.ceiling.Load(); checked != nil && checked.server.start == server.start {
		writer = checked.writer
	}
	script.WriteString(`EXECUTE distlock_create (`)
	writeKeysAndValues(&script, edits.Creates)
	fmt.Fprintf(&script, `, '{%s}', %d, %d, $$\x%x$$, '%d');`,
		strings.Join(probes, ","), 1+rand.Int64N(math.MaxInt64), edits.JoinUntil, sqlstore.MarkerKey(s.config), writer)
	return script.String()
}

// writeKeysAndValues writes two arrays. Dollar quotes mean the same under every setting.
func writeKeysAndValues(script *strings.Builder, records []leases.Record) {
	separator := `$${`
	for _, r := range records {
		fmt.Fprintf(script, `%s\\x%x`, separator, r.Key)
		separator = `,`
	}
	separator = `}$$, $${`
	for _, r := range records {
		fmt.Fprintf(script, `%s\\x%x`, separator, r.Value)
		separator = `,`
	}
	script.WriteString(`}$$`)
}

// readWhole takes the results of wholeScript from the end of results. A number below lowest shows that the sequence has gone back.
func (s *store) readWhole(
	results []*pgconn.Result, edits *sqlstore.WholeEdits, lowest int64,
) (reply leases.Reply, rest []*pgconn.Result, err error) {
	created := len(results) - min(len(edits.Creates), 1)
	deleted := created - min(len(edits.Deletes), 1)
	for _, result := range results[deleted:created] {
		for _, row := range result.Rows {
			reply.Records, reply.Now = append(reply.Records, edits.Deletes[number(row[0])-1]), time.UnixMicro(number(row[1]))
		}
	}
	for _, result := range results[created:] {
		row := result.Rows[0]
		drawn, ceiling := number(row[1]), number(row[2])
		if drawn < lowest || drawn > ceiling {
			s.ceiling.Store(nil)
			s.pool.Reset() // its next connection reserves more
			return reply, results[:deleted], errOutOfRange
		}
		s.recordToken(drawn)
		marker, _ := hex.DecodeString(string(row[4])) // the server has encoded it
		reply.Evidence = driver.Evidence{Epoch: string(row[3]), Marker: string(marker), Position: drawn}
		reply.Now = time.UnixMicro(number(row[5]))
		for place := range bytes.FieldsSeq(row[0]) {
			reply.Records = append(reply.Records, leases.Record{Key: edits.Creates[number(place)-1].Key, Sequence: drawn})
		}
	}
	return reply, results[:deleted], nil
}
