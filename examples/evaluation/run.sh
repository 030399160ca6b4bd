#!/bin/sh
# An evaluation in the manner of SWE-bench. Usage: run.sh [FILE for the patch]
set -eu
patch=${1:-fix.patch}
keiki template build task --file "$(dirname "$0")/Dockerfile" --workspace-from /testbed --language none

echo '== The tests fail at first'
if keiki run --template task -- python3 -m unittest </dev/null; then
    exit 1
fi

echo '== An agent edits the repository, and its work comes out as a patch'
keiki run --template task --patch "$patch" -- sed -i 's/total = int/total += int/' durations.py </dev/null
cat "$patch"

echo '== They pass in a fresh sandbox that is given only the patch'
keiki run --template task -- sh -c 'git apply && python3 -m unittest' <"$patch"
