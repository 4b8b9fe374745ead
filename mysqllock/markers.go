package mysqllock

import (
	"context"
	"fmt"
	"strings"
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

// epoch names the server. If a crash can lose its commits, that name ends with the second at which it started.
func (v variables) epoch() string {
	epoch := strings.Join([]string{v.identity(), v["server_id"], v["server_uuid"]}, " ")
	if v.durable() {
		return epoch
	}
	return fmt.Sprint(epoch, "@", v.number("timestamp")-v.number("Uptime"))
}

func (*store) Continues(earlier, later string) bool { return sameRun(earlier, later) }

// sameRun allows for the start time, which jitters by a second.
func sameRun(earlier, later string) bool {
	start := func(epoch string) (server string, second int) {
		server, digits, _ := strings.Cut(epoch, "@")
		_, _ = fmt.Sscan(digits, &second)
		return server, second
	}
	server, second := start(earlier)
	other, otherSecond := start(later)
	return server == other && max(second-otherSecond, otherSecond-second) <= 1
}
