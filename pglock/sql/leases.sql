CREATE TABLE IF NOT EXISTS distlock_leases (key bytea PRIMARY KEY, version bigint NOT NULL, value bytea NOT NULL);
CREATE UNLOGGED TABLE IF NOT EXISTS distlock_epoch (id int PRIMARY KEY CHECK (id = 1), epoch uuid NOT NULL);
CREATE SEQUENCE IF NOT EXISTS distlock_flush;
CREATE OR REPLACE PROCEDURE distlock_edit_leases(
	keys bytea[], keep_untils bigint[], last_changes int[], -- for each edit
	matches bytea[], lines bytea[], join_untils bigint[], fields text[], likes text[], limits int[], -- for each change
	broken text[], header bytea, new_version bigint, durable bool, sparing bool, queue_wait text, lock_wait text, compression text,
	lowest bigint, ceiling_writer xid, server_start bigint,
	probes bigint[], -- in lease mode, each edit's advisory key
	mark int, -- of the Locker's multiplexed connection, or 0
	marker_key bytea, -- null if no evidence is needed
	OUT records bytea[], OUT present bool[], OUT contested bool[], OUT drawn bigint, OUT clock bigint, OUT waited bigint,
	OUT run text, OUT marker bytea, OUT latest bigint)
LANGUAGE plpgsql AS $$
-- This does what leases.Edit.Apply does. It assigns results to plain instead of using PERFORM, which is slower.
DECLARE
	newline CONSTANT bytea := decode('0a', 'hex');
	stored bytea; edited bytea; state bytea; old_line bytea;
	keep_until bigint; start int; size int; changed bool; removed bool; written bool := false; draws bool := false;
	plain text; entry text; holders text[]; earlier text[]; own bytea[]; existing bytea[];
	mode text; front text; room int; -- an entry's mode, the first entry's, and how many may hold with that entry
	woken text[] := broken; -- ids, with more fields if the claim is handed the lock
	crowded bool := false; -- a row has more than one entry
BEGIN
	IF current_setting('transaction_isolation') <> 'read committed' THEN
		COMMIT;
		SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
	END IF;
	plain := set_config('lock_timeout', lock_wait, true) || set_config('enable_seqscan', 'off', true)
		|| set_config('default_toast_compression', compression, true);
	records := array_fill(NULL::bytea, ARRAY[cardinality(keys)]); -- null for a record that is locked
	contested := array_fill(false, ARRAY[cardinality(keys)]);
	present := array_fill(false, ARRAY[last_changes[cardinality(keys)]]);
	IF cardinality(keys) > 1 THEN
		existing := ARRAY(SELECT key FROM distlock_leases WHERE key = ANY(keys));
	END IF;

	FOR i IN 1 .. cardinality(keys) LOOP -- every caller sorts the keys, so none can deadlock
		IF cardinality(keys) = 1 THEN
			IF NOT sparing THEN -- each commit wakes all who wait for its row, but only the next in this queue
				plain := set_config('lock_timeout', queue_wait, true)
					|| pg_advisory_xact_lock(1818583411, hashtext(encode(keys[i], 'hex')))
					|| set_config('lock_timeout', lock_wait, true);
			END IF;
			SELECT value || '' INTO stored FROM distlock_leases WHERE key = keys[i] FOR UPDATE; -- || decompresses it once
		ELSIF keys[i] = ANY(existing) THEN
			SELECT value || '' INTO stored FROM distlock_leases WHERE key = keys[i] FOR UPDATE SKIP LOCKED;
			CONTINUE WHEN NOT FOUND;
		ELSE
			stored := NULL;
		END IF;
		clock := extract(epoch FROM clock_timestamp()) * 1000000;
		edited := coalesce(stored, header || '0');
		size := position(newline IN edited || newline) - 1;
		plain := encode(substr(edited, 1, size), 'escape');
		IF plain !~ '^1 [^ ]* [0-9]+$' THEN -- the client reports it
			records[i] := stored;
			CONTINUE;
		END IF;
		keep_until := split_part(plain, ' ', 3);
		changed := keep_untils[i] > keep_until;
		IF changed THEN
			keep_until := keep_untils[i];
			edited := overlay(edited PLACING header || keep_until::text::bytea FROM 1 FOR size);
		END IF;

		removed := false;
		own := '{}';
		FOR c IN coalesce(last_changes[i - 1], 0) + 1 .. last_changes[i] LOOP
			start := position(matches[c] IN edited);
			present[c] := start > 0;
			changed := changed OR start > 0;
			IF start > 0 THEN
				old_line := substr(edited, start, position(newline IN substr(edited, start + 1) || newline));
				removed := removed OR lines[c] = '';
				IF lines[c] = '' OR old_line > matches[c] || (clock + 1)::text::bytea AND old_line < lines[c] THEN
					edited := overlay(edited PLACING lines[c] FROM start FOR length(old_line));
				END IF;
			ELSIF join_untils[c] > greatest(clock, keep_until) THEN
				IF (fields[c] = '' OR strpos(replace(encode(edited, 'escape'), likes[c], ''), fields[c]) = 0)
					AND (limits[c] = 0 OR cardinality(string_to_array(encode(edited, 'escape'), chr(10))) <= limits[c]) THEN
					edited := edited || lines[c];
					changed := true;
				END IF;
			END IF;
			IF join_untils[c] > 0 THEN
				own := own || matches[c];
			END IF;
		END LOOP;

		start := position(newline IN edited);
		IF start = 0 AND keep_until <= clock THEN
			edited := '';
			changed := stored IS NOT NULL;
		END IF;
		IF NOT changed THEN
		ELSIF edited = '' THEN
			DELETE FROM distlock_leases WHERE key = keys[i];
		ELSIF stored IS NOT NULL THEN
			UPDATE distlock_leases SET version = new_version, value = edited WHERE key = keys[i];
		ELSE
			INSERT INTO distlock_leases VALUES (keys[i], new_version, edited) ON CONFLICT DO NOTHING;
			CONTINUE WHEN NOT FOUND;
		END IF;
		records[i] := edited;
		written := written OR changed;
		CONTINUE WHEN start = 0;
		crowded := crowded OR position(newline IN substr(edited, start + 1)) > 0;

		-- A transaction that takes the key after this probe finds the committed entry.
		IF probes IS NOT NULL AND (own <> '{}' OR removed AND NOT sparing) THEN
			contested[i] := NOT (pg_try_advisory_xact_lock_shared(1668246896, 0) AND pg_try_advisory_xact_lock_shared(probes[i]));
		END IF;

		-- An exclusive claim that is first needs a number, if it is trying or if a removal has put it there.
		entry := encode(substr(edited, start, 100), 'escape');
		IF split_part(entry, ' ', 3) = 'x' THEN
			state := (split_part(entry, ' ', 1) || ' ')::bytea;
			IF state = ANY(own) THEN
				draws := true;
			ELSIF removed AND NOT sparing AND position(state IN stored) <> position(newline IN stored) THEN
				draws := true;
				woken := woken || concat(substr(split_part(entry, ' x ', 1), 2), ' ', (probes IS NOT NULL AND NOT contested[i])::int);
			END IF;
		ELSIF removed THEN -- shared claims are woken if they hold now, and did not before
			FOREACH state IN ARRAY ARRAY[stored, edited] LOOP
				earlier := holders;
				holders := '{}';
				mode := NULL;
				front := NULL;
				FOREACH entry IN ARRAY (string_to_array(encode(state, 'escape'), chr(10)))[2:] LOOP
					IF split_part(entry, ' ', 3) IS DISTINCT FROM mode THEN -- the patterns are slow, and the mode seldom changes
						mode := split_part(entry, ' ', 3);
						front := coalesce(front, mode);
						room := CASE WHEN front = 's' AND mode = 's' THEN 2147483647
							WHEN front ~ '^s[0-9]+$' THEN substring(mode FROM '^s([0-9]+)$')::int END;
					END IF;
					EXIT WHEN cardinality(holders) >= greatest(room, 1);
					holders := holders || split_part(entry, ' ', 1);
				END LOOP;
			END LOOP;
			FOR place IN REVERSE cardinality(holders) .. 1 LOOP
				EXIT WHEN holders[place] = ANY(earlier);
				woken := woken || holders[place];
			END LOOP;
		END IF;
	END LOOP;

	drawn := 0;
	IF draws THEN -- every row is locked by now. The first call takes the sequence's lock, so the second cannot fail.
		drawn := nextval('distlock_tokens');
		drawn := CASE WHEN pg_advisory_lock_shared(1684632436, 1953459054) IS NOT NULL
			THEN nextval('distlock_tokens') * pg_advisory_unlock_shared(1684632436, 1953459054)::int END;
		SELECT drawn INTO drawn FROM distlock_live WHERE id = 1 AND drawn BETWEEN lowest AND ceiling AND xmin = ceiling_writer
			AND (extract(epoch FROM pg_postmaster_start_time()) * 1000000)::bigint = server_start;
	END IF;
	IF NOT sparing THEN
		FOREACH entry IN ARRAY woken LOOP -- an id may end with the name of its Locker's channel
			plain := split_part(split_part(entry, ' ', 1), '.', 2);
			plain := pg_notify('distlock_leases' || plain, CASE WHEN plain <> '' AND entry LIKE '% %' AND drawn > 0
				THEN entry || ' ' || drawn ELSE split_part(entry, ' ', 1) END);
		END LOOP;
	END IF;
	IF marker_key IS NOT NULL THEN
		SELECT epoch || ':' || tableoid, (SELECT value FROM distlock_leases WHERE key = marker_key), pg_sequence_last_value('distlock_tokens')
		INTO run, marker, latest FROM distlock_epoch WHERE id = 1;
	END IF;
	clock := extract(epoch FROM clock_timestamp()) * 1000000;
	waited := clock - extract(epoch FROM statement_timestamp()) * 1000000;

	-- Other claims must not wait for the disk behind these rows, and NOTIFY locks the whole database until its
	-- commit. So then a second transaction waits instead. It needs to write something, and setval leaves nothing.
	IF NOT (durable AND written) OR crowded OR woken <> '{}' THEN
		plain := set_config('synchronous_commit', 'off', true);
		COMMIT;
		IF durable AND written THEN
			plain := set_config('lock_timeout', '0', true) || setval('distlock_flush', 1);
		END IF;
	END IF;
	IF durable AND written THEN
		plain := set_config('synchronous_commit', 'on', true) || set_config('client_min_messages', 'warning', true);
		COMMIT; -- before the reply, which a frozen client might not take
	END IF;
	IF mark <> 0 AND 0 < ANY(join_untils) AND pg_try_advisory_xact_lock_shared(1668246896, mark) THEN -- that connection has ended
		contested := array_fill(true, ARRAY[cardinality(keys)]);
	END IF;
END $$;
