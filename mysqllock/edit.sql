{{- /*
This does what leases.Edit.Apply does. For each edit, @old is the record, or null if it is locked. @new is
the edited record, or null if it is locked or damaged. @result0, @result1 and so on keep the results until
after the commit, because a frozen client might not take them. @found has a digit for each change.

An error skips the rest of the message and leaves the transaction open. So only a lone edit, which has
locked nothing yet, waits for a record. Other waits are rare, and the server then allows a second of silence.
*/ -}}
SET wait_timeout = 1, @found = '', @draws = 0, @distlock_sequence = 0;
START TRANSACTION;
{{- range $i, $edit := .Edits}}
	{{- $key := hex .Key}}
	{{- if eq (len $.Edits) 1}}
		/*M! SET STATEMENT max_statement_time = {{$.LockWait.Seconds}} FOR */
		SELECT /*+ MAX_EXECUTION_TIME({{$.LockWait.Milliseconds}}) */ COUNT(*), COALESCE(MAX(value), _binary '{{$.Header}}0')
		INTO @exists, @old FROM distlock_leases WHERE lock_key = {{$key}} FOR UPDATE;
	{{- else}}
		SELECT COUNT(*), COALESCE(MAX(value), _binary '{{$.Header}}0')
		INTO @exists, @old FROM distlock_leases WHERE lock_key = {{$key}} FOR UPDATE /*M!100600 SKIP LOCKED */ /*!80000 SKIP LOCKED */;
		SELECT IF(COUNT(*), NULL, @old) INTO @old FROM distlock_leases WHERE NOT @exists AND lock_key = {{$key}};
	{{- end}}
	{{- $header := "SUBSTRING_INDEX(@old, X'0a', 1)"}}
	{{- $keep := printf "CAST(SUBSTRING_INDEX(%s, ' ', -1) AS SIGNED)" $header}}
	SET @keep = GREATEST({{$keep}}, {{.KeepUntil}}),
		@new = IF({{$header}} = CONCAT('1 ', SUBSTRING_INDEX(SUBSTRING_INDEX(@old, ' ', 2), ' ', -1), ' ', {{$keep}}), @old, NULL);
	{{- if .KeepUntil}}
		SET @new = CONCAT('{{$.Header}}', @keep, SUBSTRING(@new, LENGTH({{$header}}) + 1));
	{{- end}}

	{{- range .Changes}}
		{{- $match := hex .Match}}
		{{- $line := printf "CONCAT(%s, SUBSTRING_INDEX(SUBSTRING(@new, LOCATE(%[1]s, @new) + %d), X'0a', 1))" $match (len .Match)}}
		SET @found = CONCAT(@found, (LOCATE({{$match}}, @new) > 0) IS TRUE), @line = IF(LOCATE({{$match}}, @new), {{$line}}, NULL);
		SET @new = CASE
		{{- if .Removes}}
			WHEN @line IS NOT NULL THEN REPLACE(@new, @line, '')
		{{- else}}
			WHEN @line > CONCAT({{$match}}, {{$.Now}} + 1) THEN REPLACE(@new, @line, GREATEST(@line, {{hex .Line}}))
		{{- end}}
		{{- if .JoinUntil}}{{$rule := .Admission}}
			WHEN @line IS NULL AND {{.JoinUntil}} > GREATEST({{$.Now}}, @keep)
				AND {{template "count" $rule.Like}} = {{template "count" $rule.Each}}
				AND {{template "count" $rule.Each}} < {{$rule.Limit}} THEN CONCAT(@new, {{hex .Line}})
		{{- end}}
			ELSE @new END;
	{{- end}}

	SET @unused = NOT LOCATE(X'0a', @new) AND @keep <= {{$.Now}};
	INSERT INTO distlock_leases SELECT {{$key}}, {{$.Version}}, @new FROM DUAL
		WHERE NOT @unused AND (@new <> @old OR LOCATE('1', RIGHT(@found, {{len .Changes}})))
		ON DUPLICATE KEY UPDATE version = IF(@exists, {{$.Version}}, version), value = IF(@exists, @new, value);
	SET @result{{$i}} = CASE WHEN @unused THEN '' WHEN NOT @exists AND @new <> @old AND ROW_COUNT() = 0 THEN NULL
		ELSE COALESCE(@new, @old) END,
		@draws = @draws {{range .Changes}}{{if .Grant}} OR LOCATE({{hex .Match}}, @new) = NULLIF(LOCATE(X'0a', @new), 0){{end}}{{end}};
	{{- if or (not .Changes) (index .Changes 0).Removes}}{{/* removals come first */}}
		DELETE FROM distlock_leases WHERE @unused AND @exists AND lock_key = {{$key}};
	{{- end}}
{{- end}}
{{.Draw}}
COMMIT;
{{.Settings}}
SELECT {{.Now}}, @distlock_sequence, @found{{range $i, $edit := .Edits}}, @result{{$i}}{{end}}

{{- define "count"}}(LENGTH(@new) - LENGTH(REPLACE(@new, {{hex .}}, ''))) DIV {{len .}}{{end}}
