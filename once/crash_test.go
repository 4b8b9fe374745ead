package once_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testchild"
	"github.com/distlock/distlock/internal/testkit/testserver"
	"github.com/distlock/distlock/once"
	_ "github.com/distlock/distlock/pglock"
)

// pay has its effect once for each key, however often it runs.
func pay(ctx context.Context, db *pgxpool.Pool, key string, cents int) (id []byte, err error) {
	err = db.QueryRow(ctx, `
		INSERT INTO payments (request_key, cents) VALUES ($1, $2)
		ON CONFLICT (request_key) DO UPDATE SET request_key = excluded.request_key
		RETURNING id::text`, key, cents).Scan(&id)
	return id, err
}

// A process is killed between its effects and the record. One effect has a unique key, and one has none.
func TestKilledFunctionRunsAgainAndAUniqueKeyClosesTheGap(t *testing.T) {
	effects := func(ctx context.Context, db *pgxpool.Pool) ([]byte, error) {
		locktest.Succeeds(db.Exec(ctx, `INSERT INTO unguarded DEFAULT VALUES`))(t)
		return pay(ctx, db, key, 500)
	}
	if part := testchild.Part(); part != nil {
		db := locktest.Succeeds(pgxpool.New(t.Context(), part[0]))(t)
		_, err := once.Do(t.Context(), locktest.Open(t, part[0]+"&ttl=5s"), key, time.Hour, func(ctx context.Context) ([]byte, error) {
			fmt.Printf("paid %s\n", locktest.Succeeds(effects(ctx, db))(t))
			<-ctx.Done()
			return nil, ctx.Err()
		})
		t.Fatal(err)
	}

	server := testserver.Postgres(t)
	url, db := testserver.PostgresURL(server.Address), testserver.PostgresPool(t, server)
	locktest.Succeeds(db.Exec(t.Context(), `
		CREATE TABLE payments (id bigserial PRIMARY KEY, request_key text NOT NULL UNIQUE, cents int NOT NULL);
		CREATE TABLE unguarded ()`))(t)
	locker, child := locktest.Open(t, url), testchild.Start(t, url)
	firstID := child.Says("paid ")
	_, err := once.TryDo(t.Context(), locker, key, time.Hour, forbidden(t))
	expect(t, err, distlock.ErrLocked)
	child.Kill()

	for range 2 {
		id, err := once.Do(locktest.Within(t, locktest.Timeout), locker, key, time.Hour, func(ctx context.Context) ([]byte, error) { return effects(ctx, db) })
		if err != nil || string(id) != firstID {
			t.Errorf("got payment %q, %v; want %s", id, err, firstID)
		}
	}
	var payments, unguarded int
	locktest.Must(t, db.QueryRow(t.Context(), `SELECT (SELECT count(*) FROM payments), (SELECT count(*) FROM unguarded)`).Scan(&payments, &unguarded))
	if payments != 1 || unguarded != 2 {
		t.Errorf("%d payments and %d unguarded effects, want 1 and 2", payments, unguarded)
	}
}
