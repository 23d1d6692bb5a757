#!/bin/bash
# Request, grant, launch and return, with curl and jq. It needs a running cluster: `weir up --detach`.
set -euo pipefail
socket=${WEIR_HOME:-${XDG_STATE_HOME:-$HOME/.local/state}/weir}/weir.sock

call() {
    curl --silent --show-error --fail-with-body --unix-socket "$socket" --request "$1" "http://weir/v1/$2" "${@:3}"
}

# Waits for the next event of one type, and leaves it in $event.
cursor=0
await() {
    event=
    while [[ -z $event ]]; do
        page=$(call GET "jobs/$job/events?cursor=$cursor&wait=30")
        cursor=$(jq .cursor <<< "$page")
        event=$(jq --compact-output --arg type "$1" 'first(.events[] | select(.type == $type))' <<< "$page")
        [[ -n $event || $(jq .ended <<< "$page") == false ]]
    done
    echo "$event"
}

job=$(call POST jobs/open --json '{"name": "by-hand", "lease": 60}' | jq .id)

call PUT "jobs/$job/requests/workers" --json '{"count": 1, "resources": {"cpu": 1, "mem": "64M"}}' | jq --compact-output
await granted
grant=$(jq .id <<< "$event")

# With the same key, the second call launches nothing and gets the first one's answer.
launch='{"tasks": [{"grant": '$grant', "command": ["/bin/echo", "hello"], "name": "greeting"}]}'
for _ in 1 2; do
    call POST "jobs/$job/launch" --header "Idempotency-Key: greeting-$job" --json "$launch" | jq --compact-output
done
await exited

call POST "jobs/$job/return" --json '{"grants": ['"$grant"']}' > /dev/null
await released

call POST "jobs/$job/close" > /dev/null
await ended
