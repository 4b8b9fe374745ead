-- These parts make one message, which does what leases.Edit.Apply does. Each statement costs a packet.
--
-- For each edit, @old is the record if it exists and is not locked. @new is the edited record, or null if it is locked
-- or damaged. @found has a digit for each change. The results wait in variables until after the commit, because
-- a frozen client might not take them.
--
-- An error skips the rest of the message and leaves the transaction open. So only a lone edit, which has
-- locked nothing yet, waits for a record. Other waits are rare, and the server then allows a second of silence.

-- part: begin
SET ${requirePrimary}, autocommit = 0, wait_timeout = 1,
	@began = ${now}, @found = '', @draws = 0, ${absent};
-- part: absent
@exists = 0, @keep = 0, @old = NULL, @new = _binary '${header}0'
-- Lone edits queue on a named lock, which MySQL times in whole seconds. In a long queue for the row
-- itself, the first would be about to time out whenever its turn came, and little would get done.
-- part: wait
SELECT /*+ MAX_EXECUTION_TIME(${queueWait}) */
	IF(GET_LOCK(${queue}, ${queueWait}e-3 /*!80000 * 0 + 1 */), @new, NULL) INTO @new;
/*M! SET STATEMENT max_statement_time = ${lockWait}e-3 FOR */ SELECT /*+ MAX_EXECUTION_TIME(${lockWait}) */ ${record};
-- part: skip
SELECT ${record} /*M!100600 SKIP LOCKED */ /*!80000 SKIP LOCKED */;
SELECT NULL INTO @new FROM distlock_leases WHERE NOT @exists AND lock_key = ${key};
-- part: record
1, ${keep}, value,
	IF(SUBSTRING_INDEX(value, '\n', 1) = CONCAT('1 ', SUBSTRING(SUBSTRING_INDEX(value, ' ', 2), 3), ' ', ${keep}),
		value, NULL)
INTO @exists, @keep, @old, @new FROM distlock_leases WHERE @new IS NOT NULL AND lock_key = ${key} FOR UPDATE
-- part: keep
CAST(SUBSTRING_INDEX(SUBSTRING_INDEX(value, '\n', 1), ' ', -1) AS SIGNED)
-- part: raise
SET @keep = GREATEST(@keep, ${keepUntil}),
	@new = CONCAT('${header}', GREATEST(@keep, ${keepUntil}), SUBSTRING(@new, LENGTH(SUBSTRING_INDEX(@new, '\n', 1)) + 1));

-- part: find
SET @at = LOCATE(${match}, @new);
SET @found = CONCAT(@found, @at IS TRUE), @new =
-- part: remove
${find} IF(@at, INSERT(@new, @at, ${length}, ''), @new);
-- part: extend
${find} CASE
	WHEN @at = 0 AND ${joinUntil} > GREATEST(${now}, @keep)${rules} THEN CONCAT(@new, ${line})
	WHEN @at > 0 AND SUBSTRING(@new, @at, ${length}) BETWEEN CONCAT(${match}, ${now} + 1) AND ${line}
		THEN INSERT(@new, @at, ${length}, ${line})
	ELSE @new END;
-- part: length
LOCATE('\n', CONCAT(@new, '\n'), @at + 1) - @at
-- A replacement of another length would move the rest of the record each time.
-- part: onlyLike
 AND NOT LOCATE(${field}, REPLACE(@new, ${like}, REPEAT('-', LENGTH(${like}))))
-- part: belowLimit
 AND LENGTH(SUBSTRING_INDEX(@new, '\n', ${limit})) = LENGTH(@new)

-- part: write
INSERT INTO distlock_leases SELECT ${key}, ${version}, @new FROM DUAL
	WHERE @new IS NOT NULL AND ${needed} AND (NOT @exists OR @new <> @old OR LOCATE('1', RIGHT(@found, ${changes})))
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

-- part: rollback
ROLLBACK; ${end}
-- part: end
SET @left = RELEASE_LOCK(${queue}), autocommit = 1, ${idleTimeout}
-- part: commit
${end};
SELECT @began, ${now}, IF(@draws, LAST_INSERT_ID(), 0), @found, ${evidence}
