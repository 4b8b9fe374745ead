//go:build unix

package main

import (
	"slices"
	"strings"
	"testing"

	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

// finds checks doctor's status, and that it reports each text at that level.
func finds(t *testing.T, url string, code int, level string, texts ...string) {
	t.Helper()
	findings := decode[*diagnosis](newUser(t, url).run("distlock doctor --json", code)).Findings
	for _, text := range texts {
		if !slices.ContainsFunc(findings, func(f finding) bool { return f.Level == level && strings.Contains(f.Message, text) }) {
			t.Errorf("no %s has %q", level, text)
		}
	}
}

func TestDoctor(t *testing.T) {
	t.Parallel()
	locktest.Together(t, map[string]func(*testing.T){
		"Files": func(t *testing.T) {
			newUser(t, "").run("distlock doctor", 0, "file:///", "\nnote     locks do not exclude other machines\n", "\nok       a lock was taken")
			finds(t, "file://"+t.TempDir()+"?password=x&more-"+locktest.Secret+"=y", 66, "error", "not shown")
		},
		"Redis": func(t *testing.T) {
			server := testserver.Redis(t)
			client, url := testserver.RedisClient(t, server), "redis://operator:"+locktest.Secret+"@"+server.Address
			finds(t, url, 66, "error", "password")
			locktest.Must(t, client.Do(t.Context(), "ACL", "SETUSER", "operator", "on", ">"+locktest.Secret, "+@all", "~*", "&*").Err())
			finds(t, url, 0, "note", "appendonly")
			finds(t, url+"?replicas=1&ttl=1s", 66, "warning", "fewer replicas")
			locktest.Must(t, client.Do(t.Context(), "ACL", "SETUSER", "operator", "resetchannels").Err())
			finds(t, url, 1, "warning", "waiters will poll")
			newUser(t, url).run("distlock run job -- true", 0, "distlock: warning: waiters will poll")
			newUser(t, url).run("distlock ls", 0, "distlock: warning: waiters will poll")
			finds(t, "redis://"+server.Address+",password="+locktest.Secret+",ssl=False", 66, "error", "out of place")
			finds(t, "redis:/operator:"+locktest.Secret+"@"+server.Address, 66, "error", "not a database number")
			finds(t, "redis://"+server.Address+"?username=operator&password="+locktest.Secret, 1, "ok", "taken and released")
		},
		"Postgres": func(t *testing.T) {
			primary := testserver.PostgresPrimary(t)
			newUser(t, testserver.PostgresURL(primary.Address)).run("distlock ls && distlock show job", 0, "is free")
			var tables int
			locktest.Must(t, testserver.PostgresPool(t, primary).QueryRow(t.Context(), "SELECT count(*) FROM pg_stat_user_tables").Scan(&tables))
			if tables != 0 {
				t.Errorf("looking created %d tables", tables)
			}
			pooler := testserver.PostgresURL(testserver.PgBouncer(t, primary, "transaction", 4).Address)
			finds(t, pooler, 66, "error", "pooler", "mode=row")
			finds(t, pooler+"&mode=row", 0, "note", "pooler")
			finds(t, testserver.PostgresURL(primary.Address), 0, "note", "no synchronous standby", "connection closes")
			finds(t, testserver.PostgresURL(testserver.PostgresStandby(t, primary).Address), 66, "error", "is a standby")
		},
	})
}
