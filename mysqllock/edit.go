package mysqllock

import (
	"context"
	"database/sql"
	sqldriver "database/sql/driver"
	_ "embed"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"text/template"
	"time"

	"github.com/distlock/distlock/internal/driverkit/leasemode"
	"github.com/distlock/distlock/internal/driverkit/leases"
)

//go:embed edit.sql
var editSQL string

var editScript = template.Must(template.New("").Funcs(template.FuncMap{"hex": literal[string]}).Parse(editSQL))

// editParams fills in editScript.
type editParams struct {
	Edits    []leases.Edit
	Version  int64
	Header   string
	LockWait time.Duration
	// These are SQL.
	Now, Draw, Settings string
}

// Edit sends the whole transaction in one message. The edits that would not fit into it are left for the next.
func (l leaseStore) Edit(ctx context.Context, edits []leases.Edit) (leases.Reply, error) {
	s, reply := l.store, leasemode.AllLocked(edits)
	edits = edits[:fitting(edits, s.preflight.variables().number("max_allowed_packet"))]
	params := editParams{
		Edits: edits, Version: 1 + rand.Int64N(math.MaxInt64), Header: leases.NewHeader(),
		LockWait: leases.LockWait(s.config.TTL), Now: serverMicros, Settings: s.leaseSettings(),
	}
	if slices.ContainsFunc(edits, func(e leases.Edit) bool { return slices.ContainsFunc(e.Changes, leases.Change.Grant) }) {
		params.Draw = s.drawSequence(`@draws`)
	}
	var script strings.Builder
	err := editScript.Execute(&script, params)
	if err != nil {
		return reply, err
	}
	var (
		micros, sequence int64
		found            string
		values           = make([]sql.NullString, len(edits))
		columns          = []any{&micros, &sequence, &found}
	)
	for i := range values {
		columns = append(columns, &values[i])
	}
	err = s.aux.withTables(ctx, func() error {
		return s.aux.withConn(ctx, func(conn *sql.Conn) error {
			err := scanRows(ctx, conn, script.String(), nil, columns...)
			if isContention(err) {
				micros = 0
				_, err = conn.ExecContext(ctx, `ROLLBACK; `+s.leaseSettings())
			}
			if err != nil {
				_ = conn.Raw(func(any) error { return sqldriver.ErrBadConn }) // which rolls back
			}
			return err
		})
	})
	if err != nil || micros == 0 {
		return reply, s.adviseOnLeases(err)
	}
	s.recordSequence(sequence)
	reply.Now = time.UnixMicro(micros)
	for i, e := range edits {
		record := leases.Record{Value: values[i].String, Sequence: sequence}
		for _, digit := range found[:len(e.Changes)] {
			record.Found = append(record.Found, digit == '1')
		}
		if found = found[len(e.Changes):]; values[i].Valid {
			reply.Records[i] = record
		}
	}
	return reply, nil
}

// fitting returns how many of the edits fit into a message of that size, and at least one.
func fitting(edits []leases.Edit, room int) int {
	for i, e := range edits {
		room -= 2048 + 8*len(e.Key) // four times in hex
		for _, c := range e.Changes {
			room -= 2048 + 4*len(c.Metadata)
		}
		if room < 0 {
			return max(i, 1)
		}
	}
	return len(edits)
}
