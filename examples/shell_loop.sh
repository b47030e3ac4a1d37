#!/bin/sh
# Works through a folder of tickets, one prompt a file. It waits whenever intake is paused (status 75), skips a ticket
# that is quarantined (status 65), and works on through a restart of fleetwatch.
#
#     FLEETWATCH_URL=http://127.0.0.1:4318 DEPLOY=v42 sh examples/shell_loop.sh tickets/
set -u

fleetwatch-client deploy "$DEPLOY" --agent coder

for file in "$1"/*.md; do
    ticket=$(basename "$file" .md)
    while :; do
        fleetwatch-client exec --agent coder --deploy "$DEPLOY" --ticket "$ticket" --max-turns 30 \
            --when-unreachable last -- \
            "${CLAUDE_CLI:-claude}" -p --max-turns 30 --output-format stream-json --verbose <"$file" >"$file.jsonl"
        status=$?
        [ "$status" = 75 ] || break
        sleep "${PAUSE_S:-60}"
    done
    if [ "$status" = 65 ]; then
        echo "$ticket was skipped"
    else
        echo "$ticket ended with status $status"
    fi
done
