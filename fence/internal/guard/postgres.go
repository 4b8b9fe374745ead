package guard

import (
	"errors"
	"fmt"
)

// RecordInPostgres takes a name and a token, and gives the newest token. It
// writes the row even for an equal token, so that under REPEATABLE READ a
// transaction that began before another's commit fails instead of missing it.
const RecordInPostgres = `INSERT INTO distlock_fences AS fence (name, token) VALUES ($1, $2)
	ON CONFLICT (name) DO UPDATE SET token = greatest(fence.token, excluded.token) RETURNING token`

// A postgresError is how both pgx and lib/pq report a refusal.
type postgresError interface {
	error
	SQLState() string
}

// ExplainPostgres adds the cure to an error of RecordInPostgres.
func ExplainPostgres(err error) error {
	if refusal, ok := errors.AsType[postgresError](err); ok {
		switch refusal.SQLState() {
		case "42P01":
			return fmt.Errorf("%w; run fence.PostgresSchema first, in a schema on this role's search_path", err)
		case "42501":
			return fmt.Errorf("%w; the role needs GRANT SELECT, INSERT, UPDATE ON distlock_fences", err)
		}
	}
	return err
}
