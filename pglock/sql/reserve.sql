-- A crash can rewind distlock_tokens, so a number from it counts only if it is
-- at most the ceiling, which is on disk. distlock_live is an unlogged copy of the
-- ceiling, and a crash or a failover empties it. A dump does include that copy,
-- so the ceiling's low bits are a stamp, which no longer matches after a restore.
SET LOCAL synchronous_commit = on;

-- If the sequence may have gone back, it skips the rest of its range. The clock
-- covers the ranges that a restored or empty database does not know of. A ceiling
-- that is ahead of the clock is passed by a margin that grows with time, so that
-- two restores of one backup do not start from the same number.
SELECT setval('distlock_tokens', greatest(drawn, {highest}, clock, ceiling + greatest(0, clock + 16 * {range} - ceiling) / 16))
FROM (SELECT nextval('distlock_tokens') AS drawn, (SELECT ceiling FROM distlock_ceiling),
	(extract(epoch FROM clock_timestamp()) * 1000000)::bigint AS clock) AS state
WHERE drawn <= {highest} OR {live_ceiling} = 0;

WITH raised AS (
	INSERT INTO distlock_ceiling
	SELECT 1, wanted + (({new_stamp} - wanted) & {stamp_mask})
	FROM (SELECT drawn, greatest(drawn + {range} - {stamp_mask}, (SELECT ceiling FROM distlock_ceiling)) AS wanted
		FROM nextval('distlock_tokens') AS drawn) AS state
	WHERE {live_ceiling} - drawn <= {range} / 2 -- otherwise another connection has just raised it
	ON CONFLICT (id) DO UPDATE SET ceiling = excluded.ceiling RETURNING *)
INSERT INTO distlock_live SELECT * FROM raised
ON CONFLICT (id) DO UPDATE SET ceiling = excluded.ceiling;
