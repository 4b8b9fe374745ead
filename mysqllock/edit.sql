-- These parts make one message, which does what leases.Edit.Apply does. Each statement costs a packet, so there are few.
--
-- For each edit, @old is the record, or null if it is locked. @new is the edited record, or null if it is locked or
-- damaged. @found has a digit for each change. The results wait in variables until after the commit, because
-- a frozen client might not take them.
--
-- An error skips the rest of the message and leaves the transaction open. So only a lone edit, which has
-- locked nothing yet, waits for a record. Other waits are rare, and the server then allows a second of silence.

-- part: begin
SET ${requirePrimary}, autocommit = 0, wait_timeout = 1, @found = '', @draws = 0, @distlock_sequence = 0, ${absent};
-- part: absent
@exists = 0, @keep = 0, @old = _binary '${header}0', @new = _binary '${header}0'
-- part: wait
/*M! SET STATEMENT max_statement_time = ${seconds} FOR */ SELECT /*+ MAX_EXECUTION_TIME(${milliseconds}) */ ${record};
-- part: skip
SELECT ${record} /*M!100600 SKIP LOCKED */ /*!80000 SKIP LOCKED */;
SELECT NULL, NULL INTO @old, @new FROM distlock_leases WHERE NOT @exists AND lock_key = ${key};
-- part: record
1, ${keep}, value,
	IF(SUBSTRING_INDEX(value, '\n', 1) = CONCAT('1 ', SUBSTRING(SUBSTRING_INDEX(value, ' ', 2), 3), ' ', ${keep}), value, NULL)
INTO @exists, @keep, @old, @new FROM distlock_leases WHERE lock_key = ${key} FOR UPDATE
-- part: keep
CAST(SUBSTRING_INDEX(SUBSTRING_INDEX(value, '\n', 1), ' ', -1) AS SIGNED)
-- part: raise
SET @keep = GREATEST(@keep, ${keepUntil}),
	@new = CONCAT('${header}', GREATEST(@keep, ${keepUntil}), SUBSTRING(@new, LENGTH(SUBSTRING_INDEX(@new, '\n', 1)) + 1));

-- part: remove
SET @found = CONCAT(@found, LOCATE(${match}, @new) IS TRUE), @new = IF(LOCATE(${match}, @new), REPLACE(@new, ${oldLine}, ''), @new);
-- part: extend
SET @found = CONCAT(@found, LOCATE(${match}, @new) IS TRUE), @new = IF(LOCATE(${match}, @new),
	IF(${oldLine} > CONCAT(${match}, ${now} + 1), REPLACE(@new, ${oldLine}, GREATEST(${oldLine}, ${line})), @new),
	IF(${joinUntil} > GREATEST(${now}, @keep) AND ${admits}, CONCAT(@new, ${line}), @new));
-- part: oldLine
CONCAT(${match}, SUBSTRING_INDEX(SUBSTRING_INDEX(@new, ${match}, -1), '\n', 1))
-- part: admits
(LENGTH(@new) - LENGTH(REPLACE(@new, ${like}, ''))) DIV LENGTH(${like})
	BETWEEN (LENGTH(@new) - LENGTH(REPLACE(@new, ${each}, ''))) DIV LENGTH(${each}) AND ${limit} - 1

-- part: write
INSERT INTO distlock_leases SELECT ${key}, ${version}, @new FROM DUAL
	WHERE ${needed} AND (@new <> @old OR LOCATE('1', RIGHT(@found, ${changes})))
	ON DUPLICATE KEY UPDATE version = IF(@exists, ${version}, version), value = IF(@exists, @new, value);
SET ${result} = CASE WHEN @new IS NULL THEN @old WHEN NOT ${needed} THEN ''
		WHEN @exists OR ROW_COUNT() > 0 THEN @new END, -- otherwise another client has just made the row
	@deletes = @exists, @draws = @draws${grants}, ${absent};
-- part: needed
(LOCATE('\n', @new) OR @keep > ${now})
-- part: grant
 OR LOCATE(${match}, @new) = NULLIF(LOCATE('\n', @new), 0)
-- part: delete
DELETE FROM distlock_leases WHERE @deletes AND LENGTH(${result}) = 0 AND lock_key = ${key};

-- part: commit
SET autocommit = 1, ${idleTimeout};
SELECT ${now}, @distlock_sequence, @found
