-- Yields the ceiling and the sequence's latest number. If the ceiling is 0, the
-- sequence may have gone back or the server is read-only, and nothing was raised.
--
-- A crash makes the sequence jump past the ceiling, so this need not wait for the
-- disk. It must not, because no token can be drawn until it has committed.
SET LOCAL synchronous_commit = off;
SET LOCAL lock_timeout = '1s';
SELECT ceiling, CASE WHEN ceiling = 0 OR drawn >= {above} THEN drawn
	WHEN pg_advisory_xact_lock({draw_pair}) IS NOT NULL
	THEN setval('distlock_tokens', greatest({above}, pg_sequence_last_value('distlock_tokens'))) END
FROM (SELECT drawn, CASE WHEN drawn >= {highest} AND NOT current_setting('transaction_read_only')::bool THEN {live_ceiling} ELSE 0 END AS ceiling
	FROM pg_sequence_last_value('distlock_tokens') AS drawn OFFSET 0) AS state;
