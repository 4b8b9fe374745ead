package mysqllock

import (
	"context"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/distlock/distlock/driver"
	"github.com/distlock/distlock/internal/sqlstore"
)

// Key returns, as SQL, the name of the server's lock. It is a stored format. The servers have no shared named lock.
func (s *store) Key(request driver.Request) (string, error) {
	switch name := request.Name; {
	case request.Shared:
		return "", nil
	case request.Once:
		return s.digest("once", name), nil
	case s.config.Prefix != "":
		return s.digest("lock", name), nil
	case !utf8.ValidString(name), utf8.RuneCountInString(name) > 64, strings.ContainsFunc(name, func(r rune) bool { return r == 0 || r > 0xFFFF }):
		return "", fmt.Errorf("%w: with an empty prefix, a name goes to GET_LOCK as it is: give at most 64 characters of UTF-8, none of them NUL or beyond U+FFFF", driver.ErrInvalidName)
	}
	return "_utf8mb4 " + literal(request.Name), nil
}

// script returns the message for [sqlstore.Conn.Exchange]. It yields the result of each attempt, and then the sequence.
func (s *store) script(releases []sqlstore.Lock, attempts []sqlstore.Attempt) (script string) {
	if s.Rows && len(releases) > 0 {
		script = `ROLLBACK; `
	}
	var calls []string
	for _, lock := range releases {
		calls = append(calls, `RELEASE_LOCK(`+lock.Key+`)`)
	}
	if len(releases) > 0 {
		script += `DO ` + strings.Join(calls, ", ") + `; `
	}
	if len(attempts) == 0 {
		return script
	}
	calls = nil
	for _, a := range attempts {
		// Named locks are re-entrant, and MySQL takes names that differ in case for one.
		calls = append(calls, fmt.Sprintf(`IF(IS_USED_LOCK(%s) <=> CONNECTION_ID(), 0, GET_LOCK(%[1]s, %.3f) <=> 1)`, a.Key, a.Wait.Seconds()))
	}
	if s.Rows { // there is one attempt. A missing row is inserted, and never committed.
		script += fmt.Sprintf(`SET @taken = %s; START TRANSACTION;
			SELECT COUNT(*) INTO @rows FROM distlock_rows WHERE @taken AND lock_key = CAST(%s AS BINARY) FOR UPDATE NOWAIT;
			INSERT INTO distlock_rows SELECT CAST(%[2]s AS BINARY) FROM DUAL WHERE @taken
			ON DUPLICATE KEY UPDATE lock_key = lock_key; `, calls[0], attempts[0].Key)
		calls[0] = `@taken`
	}
	return script + `SELECT ` + strings.Join(calls, ", ") + `; SELECT COALESCE(MAX(latest), 0) FROM distlock_sequence`
}

// Foreign finds only holders.
func (s *store) Foreign(ctx context.Context, keys []string) (map[string][]driver.Claimant, error) {
	holders := make([]string, len(keys))
	for i, key := range keys {
		holders[i] = fmt.Sprintf(`SELECT %d AS place, IS_USED_LOCK(%s) AS id`, i, key)
	}
	var (
		found     = map[string][]driver.Claimant{}
		place, id int64
	)
	err := s.query(ctx, `SELECT * FROM (`+strings.Join(holders, ` UNION ALL `)+`) AS holders WHERE id AND IS_FREE_LOCK(CONCAT(`+markPrefix+`, id))`, func() {
		owner := driver.Owner{Label: fmt.Sprint("connection ", id)}
		found[keys[place]] = []driver.Claimant{{ID: fmt.Sprint("run KILL ", id), Held: true, Owner: owner}}
	}, &place, &id)
	return found, err
}
