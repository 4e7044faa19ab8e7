#!/usr/bin/env bash
# The far end of hostfile.sh: node.sh, with signals read from standard input, since ssh passes
# none on. If the connection is lost, the run saves and stops.
set -u

"$(dirname "$0")/node.sh" "$@" &
node=$!
{
    while read -r signal; do
        # node.sh must outlive its ranks, so it takes ABRT as the order to kill them.
        kill -s "${signal/KILL/ABRT}" "$node"
    done
    kill -s TERM "$node"
} <&0 &
listener=$!

wait "$node"
status=$?
kill "$listener" 2>/dev/null
exit "$status"
