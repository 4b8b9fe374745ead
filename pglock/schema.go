package pglock

import (
	"context"
	_ "embed"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

var (
	//go:embed sql/schema.sql
	schemaSQL string
	//go:embed sql/leases.sql
	leasesSQL string
)

const (
	grantSQL = `GRANT USAGE, UPDATE ON SEQUENCE distlock_tokens, distlock_flush TO the_role;
GRANT SELECT, INSERT, UPDATE ON distlock_ceiling, distlock_live, distlock_rows, distlock_epoch TO the_role;
GRANT SELECT, INSERT, UPDATE, DELETE ON distlock_results, distlock_leases TO the_role;
GRANT EXECUTE ON PROCEDURE distlock_edit_leases TO the_role;`

	// requireOneSet passes if only one schema has the tables and the role finds it, or if the role has a whole set of its own.
	requireOneSet = `DO $$ DECLARE schemas text; BEGIN
		SELECT string_agg(DISTINCT relnamespace::regnamespace::text, ', ') INTO schemas FROM pg_class
		WHERE relname IN ('distlock_tokens', 'distlock_results', 'distlock_leases')
		HAVING count(DISTINCT relnamespace) FILTER (WHERE pg_table_is_visible(oid)) > 1
			OR to_regclass('distlock_leases') IS NULL AND NOT bool_and(pg_table_is_visible(oid));
		IF FOUND THEN
			RAISE 'distlock''s tables are in these schemas: %. This role would not share its locks and results with their other users', schemas;
		END IF;
	END $$;`
	// inOneSchema puts missing tables beside the sequence. In an earlier schema of the search_path, they would hide the shared set.
	inOneSchema = `SELECT set_config('search_path', relnamespace::regnamespace::text, true) FROM pg_class WHERE oid = to_regclass('distlock_tokens');`
	// refusePublished undoes the transaction if it has created a table that is published.
	refusePublished = `DO $$ BEGIN
		IF EXISTS (SELECT FROM pg_publication_tables JOIN pg_class ON relname = tablename AND relnamespace = quote_ident(schemaname)::regnamespace
			WHERE tablename LIKE 'distlock%' AND pg_class.xmin = pg_current_xact_id()::xid) THEN
			RAISE 'a publication would include distlock''s new tables, and a subscriber that lacks them would stop replicating';
		END IF;
	END $$;`

	// With pglz, compressing the record is most of the work for a long queue.
	readSetUp = `SELECT 'distlock_leases'::regclass::oid, CASE WHEN 'lz4' = ANY(enumvals) THEN 'lz4' ELSE setting END
		FROM pg_settings WHERE name = 'default_toast_compression'`
	// setUpKey marks a connection that is set up. Its value is a setUpResult.
	setUpKey = "distlock.leases"
)

// A setUpResult is what one connection has found.
type setUpResult struct {
	ceilingWriter uint32 // the transaction that wrote the ceiling which it has checked
	compression   string
}

// setUp creates what is missing and reserves tokens, once for each connection.
func (s *store) setUp(ctx context.Context, conn *pgx.Conn) (err error) {
	server, data := serverOf(conn), conn.PgConn().CustomData()
	if data[setUpKey] != nil {
		return nil
	}
	var (
		missing string
		found   setUpResult
		table   uint32
	)
	if !server.hasTables {
		missing = schemaSQL
	}
	if !server.hasLeases {
		missing += leasesSQL
	}
	if missing != "" {
		if _, err := runExclusively(ctx, conn, requireOneSet+inOneSchema+missing+refusePublished); err != nil {
			return err
		}
	}
	if err := conn.QueryRow(ctx, readSetUp).Scan(&table, &found.compression); err != nil {
		return err
	}
	if found.ceilingWriter, err = s.reserveTokens(ctx, conn); err != nil {
		return err
	}
	if !server.pooled {
		if err := conn.PgConn().Exec(ctx, `DEALLOCATE ALL;`+wholeSQL).Close(); err != nil { // an earlier attempt may have failed halfway
			return err
		}
	}
	s.leasesTable.Store(table)
	s.ceiling.Store(&checkedCeiling{server, found.ceilingWriter})
	data[setUpKey] = found
	return nil
}

// runExclusively runs a script in a transaction, while no other connection sets up the database or raises
// its tokens. The pair that it locks spells "dist", "lock".
func runExclusively(ctx context.Context, conn *pgx.Conn, script string) ([]*pgconn.Result, error) {
	return conn.PgConn().Exec(ctx, `SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
		SET LOCAL lock_timeout = 0; SET LOCAL statement_timeout = '10s';
		SELECT pg_advisory_xact_lock(1684632436, 1819239275);`+script).ReadAll()
}
