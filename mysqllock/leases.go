package mysqllock

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/distlock/distlock/internal/leases"
	"github.com/distlock/distlock/internal/sqlstore"
)

func (s *store) Read(ctx context.Context, keys []string) (leases.Reply, error) {
	reply, err := s.readRecords(ctx, keyIn(keys))
	return sqlstore.InOrder(reply, keys), err
}

func (s *store) List(ctx context.Context, prefix, cursor string) (leases.Reply, error) {
	reply, err := s.readRecords(ctx, fmt.Sprintf(`lock_key >= %s AND lock_key < %s ORDER BY lock_key LIMIT %d`,
		literal(max(prefix, cursor)), literal(sqlstore.End(prefix)), sqlstore.PageSize))
	return sqlstore.Page(reply), err
}

func keyIn(keys []string) string {
	literals := make([]string, len(keys))
	for i, key := range keys {
		literals[i] = literal(key)
	}
	return `lock_key IN (` + strings.Join(literals, ", ") + `)`
}

// readRecords creates no tables, so that inspection does not. The row with an empty key has the time.
func (s *store) readRecords(ctx context.Context, condition string) (reply leases.Reply, err error) {
	const clock = `SELECT X'', CAST(` + serverMicros + ` AS BINARY)`
	var record leases.Record
	each := func() {
		if record.Key != "" {
			reply.Records = append(reply.Records, record)
		} else if micros, err := strconv.ParseInt(record.Value, 10, 64); err == nil {
			reply.Now = time.UnixMicro(micros)
		}
	}
	statement := clock + ` UNION ALL (SELECT lock_key, value FROM distlock_leases WHERE ` + condition + `)`
	if err = s.query(ctx, statement, each, &record.Key, &record.Value); errorNumber(err) == noSuchTable {
		err = s.query(ctx, clock, each, &record.Key, &record.Value)
	}
	return reply, err
}
