package pglock

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/distlock/distlock/internal/sqlstore"
)

const readCommitted = "default_transaction_isolation=read committed"

// A conn is a connection for companion locks.
type conn struct {
	*pgx.Conn
	store  *store
	server serverInfo
	guard  string // goes before each request
}

func (s *store) Connect(ctx context.Context, multiplexed bool) (_ sqlstore.Conn, err error) {
	c, config := &conn{store: s}, s.poolConfig.ConnConfig.Copy()
	if hook := s.poolConfig.BeforeConnect; hook != nil {
		if err := hook(ctx, config); err != nil {
			return nil, fmt.Errorf("BeforeConnect: %w", err)
		}
	}
	if c.Conn, err = pgx.ConnectConfig(context.WithValue(ctx, connecting{}, true), config); err != nil {
		return nil, classify(err)
	}
	mark := 1 + rand.Int32N(math.MaxInt32)
	if c.server, err = s.accept(ctx, c.Conn); err == nil && !s.Rows {
		// The guards keep two clients from locking on one backend, even if a pooler is really in transaction mode.
		_, _, err = c.Query(ctx, guard("")+s.timeouts(false)+setAll(false, readCommitted, fmt.Sprint("distlock.session=", mark))+
			fmt.Sprintf(`SELECT WHERE NOT pg_try_advisory_lock(%s, %d)`, markClass, mark))
		if c.server.pooled {
			c.guard = guard(fmt.Sprint(mark))
		}
	}
	if err != nil {
		c.Close()
		return nil, classify(err)
	} else if multiplexed {
		s.multiplexed.Store(mark)
	}
	return c, nil
}

// guard fails, by dividing by zero, on a backend that does not have this mark.
func guard(mark string) string {
	return `SELECT WHERE 1 / (coalesce(current_setting('distlock.session', true), '') = '` + mark + `')::int = 0;`
}

// timeouts makes the server end a session that is silent for just over a TTL, and never sooner, whatever the role's own settings are.
func (s *store) timeouts(local bool) string {
	millis := (s.config.TTL + 250*time.Millisecond).Milliseconds()
	return setAll(local, "statement_timeout=0", "lock_timeout=250", fmt.Sprint("idle_session_timeout=", millis),
		fmt.Sprint("idle_in_transaction_session_timeout=", millis),
		// The idle timers do not run while a request has arrived only in part.
		fmt.Sprint("tcp_keepalives_idle=", millis/4000+1), fmt.Sprint("tcp_keepalives_interval=", millis/4000+1),
		"tcp_keepalives_count=4", fmt.Sprint("tcp_user_timeout=", millis),
		"enable_seqscan=off", "jit=off", // the tables look empty to the planner, however many dead rows they have
	) + fmt.Sprintf(`SELECT WHERE current_setting('transaction_timeout', true) <> '0' AND set_config('transaction_timeout', '0', %t) = '';`, local)
}

// setAll applies settings that are written as NAME=VALUE, to the transaction if local is set and otherwise to the session.
func setAll(local bool, values ...string) string {
	calls := make([]string, len(values))
	for i, pair := range values {
		name, value, _ := strings.Cut(pair, "=")
		calls[i] = fmt.Sprintf("set_config('%s', '%s', %t)", name, value, local)
	}
	return "SELECT WHERE concat(" + strings.Join(calls, ", ") + ") = '';"
}

func (c *conn) Query(ctx context.Context, script string) (numbers []int64, harmless bool, err error) {
	s := c.store
	results, err := c.PgConn().Exec(ctx, c.guard+script).ReadAll()
	for _, result := range results {
		for _, row := range result.Rows {
			if len(row) == 1 {
				number, _ := strconv.ParseInt(string(row[0]), 10, 64)
				numbers = append(numbers, number)
			}
		}
	}
	switch {
	case c.PgConn().ParameterStatus("default_transaction_read_only") == "on", sqlState(err) == readOnly:
		s.leave(c.server)
		return nil, false, errStandby
	case s.hasLeft(c.server) && (!c.server.pooled || !s.Rows): // through a pooler, each transaction may reach another server
		return nil, false, errReplaced
	case sqlState(err) == noSuchTable:
		s.pool.Reset() // its next connection creates the table
	case s.Rows && sqlState(err) == lockTimedOut: // plain SQL is inserting the row
		return append(numbers, -1), false, nil
	}
	return numbers, !s.Rows && (sqlState(err) == outOfMemory || strings.HasPrefix(sqlState(err), "42")), classify(err) // or a missing table or right
}

func (c *conn) Watch(ctx context.Context) error {
	for ctx.Err() == nil {
		if err := c.PgConn().WaitForNotification(ctx); c.IsClosed() {
			return classify(err)
		}
	}
	return nil
}

func (c *conn) Close() { hangUp(c.Conn) }

// hangUp also closes the socket of an interrupted connection, which pgx would keep for 15 s.
func hangUp(conn *pgx.Conn) {
	_ = conn.Close(context.Background())
	_ = conn.PgConn().Conn().Close()
}
