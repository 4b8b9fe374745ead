package mysqllock

import (
	"context"
	"fmt"
	"time"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/sqlstore"
)

// evidence is the SQL for the marker and the position.
func (s *store) evidence() string {
	return `COALESCE((SELECT value FROM distlock_leases WHERE lock_key = ` + literal(sqlstore.MarkerKey(s.config)) + `), ''),
		(SELECT COALESCE(MAX(latest), 0) FROM distlock_sequence)`
}

func (s *store) Swap(ctx context.Context, _, old, next string) (found driver.Evidence, err error) {
	var (
		write  string
		micros int64
	)
	if key := literal(sqlstore.MarkerKey(s.config)); old != next && old == "" {
		write = fmt.Sprintf(`INSERT INTO distlock_leases VALUES (%s, 0, %s) ON DUPLICATE KEY UPDATE version = version; `, key, literal(next))
	} else if old != next {
		write = fmt.Sprintf(`UPDATE distlock_leases SET value = %s WHERE lock_key = %s AND value = %s; `, literal(next), key, literal(old))
	}
	err = s.withTables(ctx, func() error {
		return s.query(ctx, write+`SELECT `+s.evidence()+`, `+serverMicros, nil, &found.Marker, &found.Position, &micros)
	})
	found.Epoch, found.Now = s.preflight.variables()["epoch"], time.UnixMicro(micros)
	return found, err
}

// epoch names the server, the second at which it started, and whether its commits outlast a crash.
func (v variables) epoch() string {
	return fmt.Sprintf("%q %d %t", v.identity()+" "+v["server_id"]+" "+v["server_uuid"], v.number("timestamp")-v.number("Uptime"), v.durable())
}

func (*store) Continues(earlier, later string) bool {
	a, b := parseEpoch(earlier), parseEpoch(later)
	return a.sameRun(b) || a.server == b.server && a.durable
}

type epoch struct {
	server  string
	start   int
	durable bool
}

func parseEpoch(text string) (e epoch) {
	_, _ = fmt.Sscanf(text, "%q %d %t", &e.server, &e.start, &e.durable)
	return e
}

// sameRun allows for the start time, which jitters by a second.
func (e epoch) sameRun(other epoch) bool {
	return e.server == other.server && max(e.start-other.start, other.start-e.start) <= 1
}
