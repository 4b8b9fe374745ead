#!/bin/sh
# Fails if a name has changed incompatibly since api.baseline was written, and the user docs showed it then.
set -eu
cd "$(dirname "$0")/.."

release=$(git log -1 --format=%H -- tools/api.baseline)
# apidiff exits with 0 whatever it finds. Its lines look like "- ./pglock.(*Type).Method: removed".
changes=$(bin/apidiff -m -incompatible tools/api.baseline "$(go list -m)")
echo "$changes" | {
	status=0
	while read -r change; do
		name=$(echo "$change" | sed -nE 's/^- ([^:,]*[^[:alnum:]_:,])?([[:alnum:]_]+)[:,].*/\2/p')
		if [ -n "$name" ] && git grep -qw "$name" "$release" -- README.md docs ':!docs/architecture.md'; then
			echo "$change"
			status=1
		fi
	done
	exit $status
}
