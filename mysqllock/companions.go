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

func (s *store) Take(a sqlstore.Attempt) string {
	// Named locks are re-entrant, and MySQL takes names that differ in case for one.
	free := `IS_FREE_LOCK(` + a.Key + `)`
	if a.Wait > 0 {
		free = `TRUE`
	} else if a.Record != "" {
		free += ` AND NOT EXISTS (SELECT 1 FROM distlock_leases WHERE lock_key = ` + literal(a.Record) +
			` AND LOCATE(` + literal(a.Match) + `, value) <> LOCATE('\n', value))`
	}
	script := fmt.Sprintf(`SET @taken = IF(%s, GET_LOCK(%s, %.3f) <=> 1, 0); `, free, a.Key, a.Wait.Seconds())
	if key := `CAST(` + a.Key + ` AS BINARY)`; s.Rows { // a missing row is inserted, and never committed
		script += `START TRANSACTION; SELECT COUNT(*) INTO @rows FROM distlock_rows WHERE @taken AND lock_key = ` + key + ` FOR UPDATE NOWAIT;
			INSERT INTO distlock_rows SELECT ` + key + ` FROM DUAL WHERE @taken ON DUPLICATE KEY UPDATE lock_key = lock_key; `
	}
	return script + `SELECT IF(@taken, COALESCE(MAX(latest), 0), -1) FROM distlock_sequence;`
}

func (s *store) Release(lock sqlstore.Lock) string {
	release := `SELECT RELEASE_LOCK(` + lock.Key + `) <=> 1;`
	if s.Rows {
		return `ROLLBACK; ` + release
	}
	return release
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
