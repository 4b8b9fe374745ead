package all_test

import (
	"context"
	"fmt"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/distlock/distlock"
	"github.com/distlock/distlock/internal/testkit/locktest"
	"github.com/distlock/distlock/internal/testkit/testserver"
)

func migrate(ctx context.Context, locker *distlock.Locker, db *pgxpool.Pool, steps []string) error {
	return locker.Do(ctx, "migrate", func(ctx context.Context) error {
		_, err := db.Exec(ctx, `CREATE TABLE IF NOT EXISTS versions (version int PRIMARY KEY)`)
		for version := 0; err == nil && version < len(steps); version++ {
			err = pgx.BeginFunc(ctx, db, func(tx pgx.Tx) error {
				added, err := tx.Exec(ctx, `INSERT INTO versions VALUES ($1) ON CONFLICT DO NOTHING`, version)
				if err == nil && added.RowsAffected() == 1 {
					_, err = tx.Exec(ctx, steps[version])
				}
				return err
			})
		}
		return err
	})
}

// Replicas of two releases start together, and a step that ran twice would fail.
func TestMigrationRecipeRunsEachStepOnce(t *testing.T) {
	t.Parallel()
	db := testserver.PostgresPool(t, testserver.Postgres(t))
	steps := []string{`CREATE TABLE orders (id int)`, `ALTER TABLE orders ADD item text`}
	var replicas sync.WaitGroup
	for i := range 4 {
		locker := locktest.Open(t, fmt.Sprintf("mem://%p", t))
		replicas.Go(func() {
			if err := migrate(t.Context(), locker, db, steps[:1+i%2]); err != nil {
				t.Error(err)
			}
		})
	}
	replicas.Wait()
	locktest.Succeeds(db.Exec(t.Context(), `SELECT item FROM orders`))(t)
}
