package mysqllock

import (
	"context"
	"database/sql"
	sqldriver "database/sql/driver"
	"time"

	"github.com/distlock/distlock/internal/leases"
	"github.com/distlock/distlock/internal/sqlstore"
)

// Edit sends the whole transaction in one message. The edits that would not fit into it are left for the next.
func (s *store) Edit(ctx context.Context, edits []leases.Edit) (leases.Reply, error) {
	reply := sqlstore.AllLocked(edits)
	edits = edits[:fitting(edits, s.preflight.variables().number("max_allowed_packet"))]
	script, rollback := s.editScript(edits)
	var (
		began, micros, sequence int64
		found                   string
		values                  = make([]sql.NullString, len(edits))
		columns                 = []any{&began, &micros, &sequence, &found, &reply.Evidence.Marker, &reply.Evidence.Position}
	)
	for i := range values {
		columns = append(columns, &values[i])
	}
	committed, err := s.transact(ctx, script, rollback, columns...)
	if !committed {
		return reply, err
	}
	s.recordSequence(sequence)
	reply.Evidence.Epoch = s.preflight.variables()["epoch"]
	reply.Now, reply.Waited = time.UnixMicro(micros), time.Duration(micros-began)*time.Microsecond
	for i, e := range edits {
		record := leases.Record{Value: values[i].String, Sequence: sequence}
		for _, digit := range found[:len(e.Changes)] {
			record.Found = append(record.Found, digit == '1')
		}
		found = found[len(e.Changes):]
		if values[i].Valid {
			reply.Records[i] = record
		}
	}
	return reply, nil
}

// transact sends a transaction that ends with one row. It is rolled back, with no error, if another was in its way.
func (s *store) transact(ctx context.Context, script, rollback string, columns ...any) (committed bool, _ error) {
	err := s.withTables(ctx, func() error {
		return s.withConn(ctx, func(conn *sql.Conn) error {
			err := conn.QueryRowContext(ctx, script).Scan(columns...)
			committed = err == nil
			if isContention(err) {
				_, err = conn.ExecContext(ctx, rollback)
			}
			if err != nil {
				_ = conn.Raw(func(any) error { return sqldriver.ErrBadConn }) // which rolls back
			}
			return err
		})
	})
	return committed, err
}

// fitting returns how many of the edits fit into a message of that size, and at least one.
func fitting(edits []leases.Edit, room int) int {
	for i, e := range edits {
		room -= 2048 + 8*len(e.Key) // up to four times, in hex
		for _, c := range e.Changes {
			room -= 2048 + 4*len(c.Metadata)
		}
		if room < 0 {
			return max(i, 1)
		}
	}
	return len(edits)
}
