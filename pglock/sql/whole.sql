-- These statements are for sqlstore.Server.EditWhole. Each yields the places of the keys that it has dealt with.
-- The tables look empty to the planner, however many dead rows they have.
SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off; SET plan_cache_mode = force_generic_plan;

-- It takes the keys and the values.
PREPARE distlock_delete (bytea[], bytea[]) AS
DELETE FROM distlock_leases WHERE key = ANY($1) AND value = $2[array_position($1, key)]
RETURNING array_position($1, key), (extract(epoch FROM clock_timestamp()) * 1000000)::bigint;

-- It takes the keys, the values, their advisory keys in lease mode, the version, the time until which to join, the marker's
-- key and the ceiling's writer. A transaction that takes an advisory key after the probe finds the committed entry.
-- The number is drawn after the aggregate, and so when every row is locked.
PREPARE distlock_create (bytea[], bytea[], bigint[], bigint, bigint, bytea, xid) AS
WITH created AS (
	INSERT INTO distlock_leases
	SELECT key, $4, value FROM (SELECT unnest($1) AS key, unnest($2) AS value, unnest($3) AS probe) AS wanted
	WHERE $5 > extract(epoch FROM clock_timestamp()) * 1000000
		AND (SELECT false FROM distlock_leases WHERE key = wanted.key) IS NULL -- ON CONFLICT would wait for its writer
		AND (probe IS NULL OR pg_try_advisory_xact_lock_shared(1668246896, 0) AND pg_try_advisory_xact_lock_shared(probe))
	ON CONFLICT DO NOTHING RETURNING key)
SELECT string_agg(array_position($1, key)::text, ' '),
	CASE WHEN pg_advisory_xact_lock_shared(1684632436, 1953459054) IS NOT NULL THEN nextval('distlock_tokens') END,
	(SELECT ceiling FROM distlock_live WHERE id = 1 AND xmin = $7),
	(SELECT epoch || ':' || tableoid FROM distlock_epoch WHERE id = 1),
	(SELECT encode(value, 'hex') FROM distlock_leases WHERE key = $6),
	(extract(epoch FROM clock_timestamp()) * 1000000)::bigint
FROM created;
