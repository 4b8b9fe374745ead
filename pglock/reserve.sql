-- A crash can rewind distlock_tokens, so a number from it counts only if it is
-- at most the ceiling, which is on disk. distlock_live is an unlogged copy of the
-- ceiling: a crash or a failover empties it, and the sequence then skips the rest
-- of its range. The clock is a floor for a database that lost these tables.
SET LOCAL synchronous_commit = on;

SELECT setval('distlock_tokens', greatest(
	nextval('distlock_tokens'),
	(SELECT ceiling FROM distlock_ceiling),
	(extract(epoch FROM clock_timestamp()) * 1000000)::bigint))
WHERE NOT EXISTS (SELECT FROM distlock_live);

INSERT INTO distlock_ceiling AS reserved VALUES (1, nextval('distlock_tokens') + :range)
ON CONFLICT (id) DO UPDATE SET ceiling = greatest(reserved.ceiling, excluded.ceiling);

INSERT INTO distlock_live SELECT * FROM distlock_ceiling
ON CONFLICT (id) DO UPDATE SET ceiling = excluded.ceiling;
