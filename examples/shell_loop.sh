#!/bin/sh
# Works through a folder of tickets, one prompt a file, and waits whenever intake is paused.
#
#     FLEETWATCH_URL=http://127.0.0.1:4318 DEPLOY=v42 sh examples/shell_loop.sh tickets/
set -u

fleetwatch-client deploy "$DEPLOY" --agent coder

for file in "$1"/*.md; do
    ticket=$(basename "$file" .md)
    while :; do
        fleetwatch-client exec --agent coder --deploy "$DEPLOY" --ticket "$ticket" --max-turns 30 -- \
            "${CLAUDE_CLI:-claude}" -p --max-turns 30 --output-format stream-json --verbose <"$file" >"$file.jsonl"
        status=$?
        [ "$status" = 75 ] || break
        sleep "${PAUSE_S:-60}"
    done
    echo "$ticket ended with status $status"
done
