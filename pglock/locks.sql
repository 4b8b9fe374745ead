SELECT coalesce(pid, 0) AS pid, granted, mode = 'ShareLock' AS shared, waitstart,
	CASE WHEN objsubid = 1 THEN classid::bigint << 32 | objid::bigint END AS key,
	CASE WHEN objsubid = 2 AND classid = {mark_class} THEN objid::int END AS mark,
	CASE WHEN objsubid = 2 AND classid = {asks_class} THEN objid::int END AS asks,
	objsubid = 2 AND classid = {admitted_class} AS admitted
FROM pg_locks WHERE locktype = 'advisory' AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
