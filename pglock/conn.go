package pglock

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/distlock/distlock/internal/leases"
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
		err = c.PgConn().Exec(ctx, guard("")+s.timeouts(false)+setAll(false, readCommitted, fmt.Sprint("distlock.session=", mark))+
			fmt.Sprintf(`SELECT pg_try_advisory_lock(%s, %d)`, markClass, mark)).Close()
		if c.server.pooled {
			c.guard = guard(fmt.Sprint(mark))
		}
	}
	if err == nil && multiplexed && !c.server.pooled {
		err = c.PgConn().Exec(ctx, `SET synchronous_commit = off;`+wholeSQL).Close()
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
	return setAll(local, "statement_timeout=0", fmt.Sprint("lock_timeout=", leases.LockWait(s.config.TTL).Milliseconds()),
		fmt.Sprint("idle_session_timeout=", millis),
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

func (c *conn) Exchange(ctx context.Context, m sqlstore.Message) (answer sqlstore.Answer, _ error) {
	s, lowest := c.store, c.store.highest.Load()+1
	script := s.script(m.Releases, m.Attempts)
	if m.Edits != nil {
		script = s.wholeScript(script, m.Edits, c.server)
	}
	results, err := c.PgConn().Exec(ctx, c.guard+cmp.Or(script, `SELECT`)).ReadAll()
	state := sqlState(err)
	if state == noSuchTable {
		s.pool.Reset() // its next connection creates the table
	}
	switch {
	case c.PgConn().ParameterStatus("default_transaction_read_only") == "on", state == readOnly:
		s.leave(c.server)
		return answer, errStandby
	case s.hasLeft(c.server) && (!c.server.pooled || !s.Rows): // a pooler may give each transaction another server
		return answer, errReplaced
	case s.Rows && state == lockTimedOut: // plain SQL is inserting the row
		return answer, nil
	case !s.Rows && state != "" && !c.IsClosed():
		return sqlstore.Answer{Refusal: classify(err)}, nil
	case err != nil:
		return answer, classify(err)
	}
	if m.Edits != nil {
		answer.Edited, results, answer.EditErr = s.readWhole(results, m.Edits, lowest)
	}
	if len(m.Attempts) > 0 {
		row := results[len(results)-1].Rows[0]
		for _, taken := range row[:len(m.Attempts)] {
			answer.Taken = append(answer.Taken, string(taken) == "t")
		}
		answer.Latest = number(row[len(m.Attempts)])
	}
	return answer, nil
}

// number reads a column that has come as text. Null is 0.
func number(column []byte) int64 {
	value, _ := strconv.ParseInt(string(column), 10, 64)
	return value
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
